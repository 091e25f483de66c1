"""Quantised operators. Among codes, it is the zero point that stands for zero."""

from collections.abc import Iterator
from typing import Any

import jax

from onnx2jax.dtypes import DType
from onnx2jax.ops.quantized.quantizing import dequantized, quantized
from onnx2jax.padding.call import Call, carried, rule
from onnx2jax.padding.rules.common import image, with_channels_last
from onnx2jax.padding.rules.pointwise import apart
from onnx2jax.padding.rules.products import inner_axes, product_shape
from onnx2jax.padding.values import Padded, Shape, broadcast, masked, product, vector
from onnx2jax.sizes.expressions import agree, fixed, same

_MS = "com.microsoft."


@rule("QuantizeLinear", "DequantizeLinear", "onnx2jax.FakeQuantize")
@rule(f"{_MS}QuantizeLinear", f"{_MS}DequantizeLinear")
def conversion(call: Call) -> Any:
    x, *factors = call.inputs
    there, back = (call[name] or call.node.attributes for name in ("quantize", "dequantize"))
    for factor, attributes in zip(factors, (there, there, back, back), strict=False):
        if factor is None or agree(product(factor.shape), 1):
            continue
        if attributes.get("block_size"):
            return apart(call, range(x.ndim))
        same(x.shape[attributes.get("axis", 1) if x.ndim > 1 else 0], factor.shape[0])
    return apart(call, ())


@rule("DynamicQuantizeLinear")
def dynamic_quantization(call: Call) -> Any:
    x = call.lifted(call["x"]).masked(0)  # the range always takes in zero
    return carried(call.run(x=x), x.shape)


@rule(f"{_MS}MatMulNBits", f"{_MS}MatMulBnb4")
def block_product(call: Call) -> Any:
    return apart(call, [-1])


@rule("MatMulInteger", "QLinearMatMul")
@rule(f"{_MS}MatMulIntegerToFloat", f"{_MS}DynamicQuantizeMatMul", f"{_MS}QGemm")
def integer_product(call: Call) -> Any:
    turned = call["transA"], call["transB"]
    shape = broadcast(product_shape(call["a"], call["b"], *turned), *_factor_shapes(call))
    a, b, zero = call["a"], call["b"], call["a_zero"]
    left, right = inner_axes(a, b, *turned)
    if call.node.op_type == "DynamicQuantizeMatMul":
        a = masked(a, 0)  # the range that it quantises takes in zero
    elif zero is None or agree(product(zero.shape), 1):
        a = masked(a, 0 if zero is None else _scalar(call, zero), [left])
    else:
        fixed(a.shape[left])
    return Padded.of(call.run(a=a, b=masked(b, 0, [right]))[0], shape)


def _factor_shapes(call: Call) -> Iterator[Shape]:
    """Those of the scales, zero points and biases that are not scalars, as they broadcast."""
    by_rows = ["a_zero", *(("a_scale", "y_scale", "y_zero") * call.node.is_op("QLinearMatMul"))]
    for index, x in enumerate(call.inputs):
        name = call.node.lowering.input_name(index)
        if name not in ("a", "b") and x is not None and x.shape not in ((), (1,)):
            yield (*x.shape, 1) if x.ndim == 1 and name in by_rows else x.shape


@rule(f"{_MS}QLinearLeakyRelu", f"{_MS}QLinearSigmoid")
def activation(call: Call) -> Any:
    return apart(call, ())


@rule(f"{_MS}QLinearAveragePool", f"{_MS}QLinearGlobalAveragePool")
@rule(f"{_MS}QLinearReduceMean", f"{_MS}QLinearSoftmax")
def on_real_values(call: Call) -> Any:
    operator, given = call.node.op_type.removeprefix("QLinear"), dict(call.node.attributes)
    x = _real(call, image(call), call["x_scale"], call["x_zero"])
    given.pop("channels_last", None)
    if operator == "ReduceMean":
        y = call.op(operator, x, vector(given.pop("axes", ())), **given)
    elif operator == "Softmax" and given["opset"] < 13:
        rows = call.op(operator, call.op("Flatten", x, axis=given.get("axis", 1)))
        y = call.op("Reshape", rows, vector(x.shape), allowzero=1)
    elif operator == "Softmax":
        y = call.op(operator, x, axis=given.get("axis", -1))
    else:
        y = call.op(operator, x, **given)
    y = _codes(call, y, call["x"].dtype)
    return with_channels_last(y) if call["channels_last"] else y


@rule(f"{_MS}QLinearConcat")
def concat(call: Call) -> Any:
    given = call.inputs[2:]
    triples = zip(given[::3], given[1::3], given[2::3], strict=True)
    parts = (_real(call, call.lifted(x), scale, zero) for x, scale, zero in triples)
    return _codes(call, call.op("Concat", *parts, axis=call["axis"]), call["y_zero"].dtype)


def _real(call: Call, x: Padded, scale: Any, zero: Any) -> Padded:
    offset = None if zero is None else _scalar(call, zero)
    return x.with_stored(dequantized(x.stored, _scalar(call, scale), offset))


def _codes(call: Call, real: Any, dtype: DType) -> Padded:
    y, zero = call.lifted(real), call["y_zero"]
    offset = None if zero is None else _scalar(call, zero)
    codes = quantized(y.stored, _scalar(call, call["y_scale"]), offset, dtype)
    return y.with_stored(call.ctx.array(codes))


def _scalar(call: Call, x: Any) -> jax.Array:
    same(product(x.shape), 1)
    return call.lifted(x).array.ravel()[0]
