"""Float operators between a dequantisation and a quantisation, each with one scale a tensor."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.dtypes import DType
from onnx2jax.lowering import Array, ChannelsLast, Context, Tensor, lowering, normalize_axis
from onnx2jax.ops.math import reductions
from onnx2jax.ops.nn import activations, pooling
from onnx2jax.ops.quantized.quantizing import dequantized, quantized
from onnx2jax.padding import Call, Padded, padding_rule
from onnx2jax.padding.values import vector

_contrib = partial(lowering, domain="com.microsoft")


def _binary(
    function: Callable[[Array, Array], Array],
    a: jax.Array,
    a_scale: jax.Array,
    a_zero: jax.Array | None = None,
    b: jax.Array | None = None,
    b_scale: jax.Array | None = None,
    b_zero: jax.Array | None = None,
    y_scale: jax.Array | None = None,
    y_zero: jax.Array | None = None,
) -> Array:
    y = function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(y, y_scale, y_zero, a)


_contrib("QLinearAdd", elementwise=True)(partial(_binary, operator.add))
_contrib("QLinearMul", elementwise=True)(partial(_binary, operator.mul))


def _unary(op_type: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register `function(ctx, x, **attributes)`, which takes and gives floats in any layout."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @_contrib(op_type, raw=("x",))
        def unary(
            ctx: Context,
            x: Tensor,
            x_scale: jax.Array,
            x_zero: jax.Array | None = None,
            y_scale: jax.Array | None = None,
            y_zero: jax.Array | None = None,
            *,
            channels_last: int = 0,
            **attributes: Any,
        ) -> Tensor:
            layout, [stored] = ctx.stored(ChannelsLast(ctx.array(x)) if channels_last else x)
            y = function(ctx, layout.wrap(_real(stored, x_scale, x_zero)), **attributes)
            layout, [stored] = ctx.stored(y)
            y = layout.wrap(_codes(stored, y_scale, y_zero, x))
            return ctx.channels_last(y) if channels_last else y

        return function

    return register


_unary("QLinearAveragePool")(pooling.average_pool)
_unary("QLinearGlobalAveragePool")(pooling.global_average_pool)


@_unary("QLinearLeakyRelu")
def _leaky_relu(ctx: Context, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    layout, [stored] = ctx.stored(x)
    return layout.wrap(activations.leaky_relu(stored, alpha=alpha))


@_unary("QLinearSigmoid")
def _sigmoid(ctx: Context, x: Tensor) -> Tensor:
    layout, [stored] = ctx.stored(x)
    return layout.wrap(activations.sigmoid(stored))


padding_rule("com.microsoft.QLinearLeakyRelu", "com.microsoft.QLinearSigmoid")(Call.run_unmasked)


@_unary("QLinearReduceMean")
def _mean(ctx: Context, x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
    return reductions.reduce_axes(ctx, reductions.mean, x, axes or range(x.ndim), keepdims)


@_unary("QLinearSoftmax")
def _softmax(ctx: Context, x: Tensor, *, opset: int, axis: int | None = None) -> Array:
    # Before opset 13, all the axes from `axis` on form one row.
    first = normalize_axis((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
    return jax.nn.softmax(ctx.array(x), tuple(range(first, x.ndim)) if opset < 13 else first)


@padding_rule("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
@padding_rule("com.microsoft.QLinearReduceMean", "com.microsoft.QLinearSoftmax")
def padded_on_real_values(call: Call) -> Any:
    operator, given = call.node.op_type.removeprefix("QLinear"), dict(call.node.attributes)
    x = _padded_real(call, call.channels_first(), call["x_scale"], call["x_zero"])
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
    y = _padded_codes(call, y, call["x"].dtype)
    return y.with_channels_last() if call["channels_last"] else y


@_contrib("QLinearWhere", elementwise=True)
def qlinear_where(
    condition: jax.Array,
    a: jax.Array,
    a_scale: jax.Array,
    a_zero: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    b_zero: jax.Array,
    y_scale: jax.Array,
    y_zero: jax.Array,
) -> Array:
    y = jnp.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(y, y_scale, y_zero, a)


@_contrib("QLinearConcat", raw=("triples",))
def qlinear_concat(
    ctx: Context, y_scale: jax.Array, y_zero: jax.Array, *triples: Tensor, axis: int
) -> Tensor:
    layout, tensors = ctx.stored(*triples[::3])
    scales, zeros = map(ctx.array, triples[1::3]), map(ctx.array, triples[2::3])
    parts = [_real(*triple) for triple in zip(tensors, scales, zeros, strict=True)]
    y = jnp.concatenate(parts, layout.axis(normalize_axis(axis, layout.rank)))
    return layout.wrap(_codes(y, y_scale, y_zero, y_zero))


@padding_rule("com.microsoft.QLinearConcat")
def padded_qlinear_concat(call: Call) -> Any:
    given = call.inputs[2:]
    triples = zip(given[::3], given[1::3], given[2::3], strict=True)
    parts = (_padded_real(call, call.padded(x), scale, zero) for x, scale, zero in triples)
    return _padded_codes(call, call.op("Concat", *parts, axis=call["axis"]), call["y_zero"].dtype)


def _real(x: Array | None, scale: Array | None, zero: Array | None) -> Array:
    if x is None:
        raise ValueError("it needs two operands")
    return dequantized(x, *_scalars(scale, zero))


def _codes(y: Array, scale: Array | None, zero: Array | None, like: Tensor) -> Array:
    return quantized(y, *_scalars(scale, zero), like.dtype)


def _scalars(scale: Array | None, zero: Array | None) -> tuple[Array, Array | None]:
    if scale is None or scale.size != 1 or (zero is not None and zero.size != 1):
        raise ValueError("each tensor needs one scale, and at most one zero point")
    return scale.reshape(()), None if zero is None else zero.reshape(())


def _padded_real(call: Call, x: Padded, scale: Any, zero: Any) -> Padded:
    offset = None if zero is None else call.one_element(zero)
    return x.with_stored(dequantized(x.stored, call.one_element(scale), offset))


def _padded_codes(call: Call, real: Any, dtype: DType) -> Padded:
    y, zero = call.padded(real), call["y_zero"]
    offset = None if zero is None else call.one_element(zero)
    codes = quantized(y.stored, call.one_element(call["y_scale"]), offset, dtype)
    return y.with_stored(call.ctx.array(codes))
