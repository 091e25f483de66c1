"""Moving between real values and quantised ones. These keep the layout that they are given."""

from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.lowering import Context, Tensor, lowering
from onnx2jax.lowering.layout import Layout, to_channels_last
from onnx2jax.ops.math.arithmetic import div
from onnx2jax.ops.quantized import quantizing
from onnx2jax.ops.quantized.quantizing import FLOAT, UINT8, real
from onnx2jax.ops.tensor.cast import convert

_FIELDS: dict[str, Any] = {"raw": ("x",), "untrained": ("scale", "zero"), "folds": True}


@lowering("QuantizeLinear", since=10, **_FIELDS)
@lowering("QuantizeLinear", domain="com.microsoft", **_FIELDS)
def quantize_linear(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    layout, values = quantized_levels(ctx, ctx.node.opset, x, scale, zero, **ctx.node.attributes)
    return layout.wrap(quantizing.as_codes(values, _code_type(zero, output_dtype)))


@lowering("DequantizeLinear", since=10, **_FIELDS)
@lowering("DequantizeLinear", domain="com.microsoft", **_FIELDS)
def dequantize_linear(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else _arithmetic_type(scale)
    layout, *operands = _aligned(ctx, x, scale, zero, axis, block_size)
    return layout.wrap(convert(quantizing.dequantized(*operands), dtype))


@lowering("DynamicQuantizeLinear", since=11, raw=("x",))
def dynamic_quantize_linear(ctx: Context, x: Tensor) -> tuple[Tensor, jax.Array, jax.Array]:
    layout, (stored,) = ctx.stored(x)
    codes, scale, zero = quantizing.dynamically_quantized(ctx.array(stored))
    return layout.wrap(codes), scale, zero


def quantized_levels(
    ctx: Context,
    opset: int,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> tuple[Layout, Tensor]:
    dtype = _code_type(zero, output_dtype)
    # Before opset 23 the spec names no precision, and onnxruntime divides in float32.
    default = _arithmetic_type(scale) if opset >= 23 else FLOAT
    quotient = dtypes.from_onnx(precision) if precision else default
    layout, x, scale, zero = _aligned(ctx, x, scale, zero, axis, block_size)
    wide = dtypes.accumulator(quotient)
    ratio = div(*(convert(convert(value, quotient), wide) for value in (x, scale)))
    ratio = convert(convert(ratio, quotient), wide)
    return layout, real(quantizing.levels(ratio, zero, dtype, saturate))


def _aligned(
    ctx: Context, x: Tensor, scale: Tensor, zero: Tensor, axis: int, block_size: int
) -> tuple[Layout, Tensor, Tensor, Tensor]:
    """The storage of `x`, with a scale and a zero point that broadcast to it."""
    scale, zero = (quantizing.along(v, x.shape, axis, block_size) for v in (scale, zero))
    layout, (x, scale) = ctx.stored(x, scale)
    if zero is not None and layout.channels_last:
        zero = to_channels_last(zero, layout.rank)
    return layout, x, scale, zero


def _code_type(zero: Tensor, output_dtype: int) -> DType:
    implied: DType = UINT8 if zero is None else zero.dtype
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else implied
    if zero is not None and dtype != implied:
        raise ValueError(f"output_dtype is {dtype}, but the zero point is {implied}")
    return dtype


def _arithmetic_type(scale: Tensor) -> DType:
    """The scale's type, unless that is int32 or e8m0."""
    dtype: DType = scale.dtype
    return dtype if dtypes.is_float(dtype) and dtype.itemsize > 1 else FLOAT
