"""Reading by index. One that is out of range is clipped, so that a spoiled gradient arrives."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import (
    Array,
    Context,
    Tensor,
    is_known,
    is_symbolic,
    lowering,
    normalize_axis,
)
from onnx2jax.ops.tensor.indexing import checked, element_index, traced_indices, tuple_index


@lowering("Gather", folds=True, raw=("indices",), moves="select", indexing="slices")
def gather(ctx: Context, data: Array, indices: Tensor, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    indices = checked(ctx, indices, size)
    if is_known(data) and is_known(indices):
        ctx.reserve(data.shape[:axis] + indices.shape + data.shape[axis + 1 :], data.dtype)
        return np.take(data, indices, axis)
    if is_known(indices) and (start := _start_of_run(indices, size)) is not None:
        # Unlike gathers, many slices of one array become a split, and share their kernels.
        rows = lax.slice_in_dim(data, start, start + indices.size, axis=axis)
        return rows.reshape(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])
    places = traced_indices(ctx, indices)
    return jnp.take(data, jnp.where(places < 0, places + size, places), axis, mode="clip")


def _start_of_run(indices: NDArray, size: int) -> int | None:
    """The first place, if each of the others follows the one before it."""
    if not indices.size or is_symbolic(indices) or not isinstance(size, int):
        return None
    places = indices.ravel().astype(np.int64) % size
    return int(places[0]) if (np.diff(places) == 1).all() else None


@lowering(
    "GatherElements", since=11, folds=True, raw=("indices",), moves="select", indexing="elements"
)
def gather_elements(ctx: Context, data: Array, indices: Tensor, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    index = element_index(ctx, data, indices, axis)
    if is_known(data):
        return np.asarray(data[index])
    # Unlike general indexing, this builds no coordinates for the other axes.
    region = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
    return jnp.take_along_axis(data[region], index[axis], axis, mode="clip")


@lowering(
    "GatherND", since=11, folds=True, raw=("indices",), moves="select", indexing="coordinates"
)
def gather_nd(ctx: Context, data: Array, indices: Tensor, *, batch_dims: int = 0) -> Array:
    if indices.shape[-1] == 0:
        raise ValueError("the last axis of the indices is empty")
    index = tuple_index(ctx, data, indices, batch_dims)
    return data[index] if is_known(data) else data.at[index].get(mode="clip")
