"""Fusing QuantizeLinear with each DequantizeLinear that reads it.

Integers carry no gradient, so the pair would give zeros. The fused node never leaves floats.
"""

import math

import numpy as np

from onnx2jax.ir import Node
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


def grid_of(node: Node, match: Match) -> tuple[float, int] | None:
    """The scale and the uint8 zero point, if the node rounds a float32 tensor to one grid."""
    scale, zero, back_scale, back_zero = (match.value(node.input(i)).known for i in range(1, 5))
    attributes = node.attributes["quantize"], node.attributes["dequantize"]
    if any(x.get("output_dtype") or x.get("precision") for x in attributes):
        return None
    if scale is None or zero is None or back_scale is None or back_zero is None:
        return None
    if any(x.size != 1 for x in (scale, zero, back_scale, back_zero)):
        return None
    are_floats = match.value(node.inputs[0]).type.dtype == scale.dtype == back_scale.dtype == "f4"
    is_undone = (scale.item(), zero.item()) == (back_scale.item(), back_zero.item())
    if are_floats and is_undone and zero.dtype in ("i1", "u1") and 0 < scale.item() < math.inf:
        return scale.item(), zero.item() + (128 if zero.dtype == np.int8 else 0)
    return None
