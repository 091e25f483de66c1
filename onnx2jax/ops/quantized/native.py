"""Layers with 8-bit weights, by the native kernel where their scales and zero points allow."""

from collections.abc import Callable

import jax
import numpy as np

from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.native.quantized import IntegerLayer
from onnx2jax.kernels.table import NATIVE_INTEGERS
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.dispatch import natively


def in_integers(
    ctx: Context,
    layer: Layer,
    grid: tuple[float, int] | None,
    weight: tuple[Tensor, Tensor, Tensor | None],
    scaled: tuple[int, int],
    plain: Callable[[Context], jax.Array],
) -> jax.Array:
    """`weight` is the codes, scale and zero point; `scaled`, the scales' axis and block size."""
    (codes, scale, zero), (axis, block_size) = weight, scaled
    if not isinstance(codes, Weight) or codes.ndim < 2 or block_size or scale.dtype != np.float32:
        return plain(ctx)
    factors = [scale] if zero is None else [scale, zero]
    by_output = axis % codes.ndim == (0 if layer.transposed else 1)
    shapes = [(), (1,), *[(layer.outputs,)] * by_output]
    is_dense = layer.window is None and codes.ndim == 2
    if any(x.shape not in shapes for x in factors) or not (is_dense or _is_symmetric(codes, zero)):
        return plain(ctx)
    if zero is not None and zero.dtype != codes.dtype:
        return plain(ctx)
    if not all(isinstance(x, Weight) for x in factors):
        return plain(ctx)
    return natively(ctx, NATIVE_INTEGERS, IntegerLayer(layer, grid), codes, *factors, plain=plain)


def _is_symmetric(codes: Weight, zero: Tensor | None) -> bool:
    value = 0 if zero is None else zero.value if isinstance(zero, Weight) else zero
    middle = 128 if codes.dtype == np.uint8 else 0
    return codes.ndim > 2 and isinstance(value, int | np.ndarray) and bool(np.all(value == middle))
