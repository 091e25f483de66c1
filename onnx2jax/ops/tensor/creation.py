"""Operators that make a larger tensor from a smaller description."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import (
    Array,
    Context,
    Tensor,
    dims,
    is_known,
    is_symbolic,
    lowering,
    normalize_axis,
)
from onnx2jax.lowering.values import FOLD_LIMIT
from onnx2jax.sizes.symbolic.sizes import simplified


@lowering("Expand", since=8, folds=True, static=("shape",), moves="broadcast")
def expand(ctx: Context, data: Array, shape: NDArray) -> Array:
    return _broadcast(ctx, data, jnp.broadcast_shapes(data.shape, tuple(dims(shape))))


@lowering("ConstantOfShape", since=9, folds=True, static=("shape",))
def constant_of_shape(ctx: Context, shape: NDArray, *, value: NDArray | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return _broadcast(ctx, fill, tuple(dims(shape)))


def _broadcast(ctx: Context, data: Tensor, shape: tuple[int, ...]) -> Array:
    if is_known(data) and not any(map(jax.export.is_symbolic_dim, shape)):
        return np.broadcast_to(data, shape)  # a view, whatever its size
    return jnp.broadcast_to(ctx.array(data), shape)


@lowering("Tile", since=6, folds=True, static=("repeats",), moves="repeat")
def tile(ctx: Context, data: Array, repeats: NDArray) -> Array:
    counts = dims(repeats)
    if len(counts) != data.ndim:
        raise ValueError(f"it needs {data.ndim} repeats, one for each axis, but has {len(counts)}")
    known = is_known(data) and not is_symbolic(repeats)
    if known and _worth_folding(ctx, data.size * math.prod(counts), data.dtype):
        return np.tile(data, counts)
    return jnp.tile(ctx.array(data), counts)


@lowering("Tile", static=("tiles", "axis"), moves="repeat")
def tile_1(data: jax.Array, tiles: NDArray, axis: NDArray) -> jax.Array:
    chosen = normalize_axis(int(axis.item()), data.ndim)
    return jnp.tile(data, [int(tiles.item()) if i == chosen else 1 for i in range(data.ndim)])


@lowering("Range", since=11, folds=True, host=True, static=("start", "limit", "delta"))
def arange(
    ctx: Context, start: NDArray, limit: NDArray, delta: NDArray, *, stash_type: int = 1
) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    if step == 0:
        raise ValueError("its delta is zero")
    if any(map(is_symbolic, (start, limit, delta))):
        length = simplified(jax.core.max_dim(simplified(-((first - last) // step)), 0))
        counted: Array = jnp.arange(length, dtype=dtypes.canonical(np.int64)) * step + first
        return counted
    whole = dtypes.is_integer(start.dtype)
    count = max(0, -((first - last) // step) if whole else math.ceil((last - first) / step))
    wide = range_dtype(start.dtype, stash_type)
    if _worth_folding(ctx, count, start.dtype):
        return np.asarray(np.arange(count).astype(wide) * step + first).astype(start.dtype)
    dtypes.narrow(limit)  # the values lie between it and the start, so they fit if those do
    steps = jnp.arange(count, dtype=dtypes.canonical(wide))
    values = steps * ctx.array(delta.reshape(())) + ctx.array(start.reshape(()))
    return values.astype(dtypes.canonical(start.dtype))


def range_dtype(dtype: dtypes.DType, stash_type: int) -> dtypes.DType:
    """What Range computes in. Its `stash_type` counts only for half precision."""
    return dtype if dtypes.accumulator(dtype) == dtype else dtypes.stash(dtype, stash_type)


def _worth_folding(ctx: Context, size: int, dtype: dtypes.DType) -> bool:
    if demanded := ctx.eager or ctx.node.outputs[0] in ctx.deciding:
        ctx.reserve([size], dtype)
    return demanded or size <= FOLD_LIMIT
