"""Fusing QuantizeLinear with each DequantizeLinear that reads it.

Integers carry no gradient, so the pair would give zeros. The fused node never leaves floats.
"""

from collections.abc import Mapping

from onnx2jax.lowering import INTERNAL, Array, Context, Tensor, lowering
from onnx2jax.ops.quantized.conversions import dequantize_linear, quantized_levels
from onnx2jax.passes.patterns import Expression, Match, Operators, Rule, op, ours, rewrite

_microsoft = Operators("com.microsoft")


@rewrite
def fake_quantization(x: Expression, scale: Expression) -> Rule:
    codes = op.QuantizeLinear(x, scale) | _microsoft.QuantizeLinear(x, scale)
    values = op.DequantizeLinear(codes) | _microsoft.DequantizeLinear(codes)

    def fused(match: Match) -> Expression:
        there, back = match[codes].node, match[values].node
        inputs = (x, scale, there.input(2), *back.inputs[1:])
        return ours.FakeQuantize(
            *inputs, opset=there.opset, quantize=there.attributes, dequantize=back.attributes
        )

    return values, fused


@lowering("FakeQuantize", domain=INTERNAL, raw=("x",), folds=True)
def fake_quantize(
    ctx: Context,
    x: Tensor,
    scale: Array,
    zero: Array | None = None,
    back_scale: Array | None = None,
    back_zero: Array | None = None,
    *,
    opset: int,
    quantize: Mapping[str, int],
    dequantize: Mapping[str, int],
) -> Tensor:
    layout, values = quantized_levels(ctx, opset, x, scale, zero, **quantize)
    assert back_scale is not None  # it has a default only because it follows `zero`
    return dequantize_linear(ctx, layout.wrap(values), back_scale, back_zero, **dequantize)
