"""Reading by index. One that is out of range is clipped, so that a spoiled gradient arrives."""

import jax.numpy as jnp
import numpy as np
from jax import lax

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


@lowering("Gather", folds=True, raw=("indices",))
def gather(ctx: Context, data: Array, indices: Tensor, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    indices = checked(ctx, indices, size)
    if is_known(data) and is_known(indices):
        ctx.reserve(data.shape[:axis] + indices.shape + data.shape[axis + 1 :], data.dtype)
        return np.take(data, indices, axis)
    scalar = indices.ndim == 0 and not is_symbolic(indices)
    if is_known(indices) and scalar and isinstance(size, int):
        return lax.index_in_dim(data, indices.item(), axis, keepdims=False)
    places = traced_indices(ctx, indices)
    return jnp.take(data, jnp.where(places < 0, places + size, places), axis, mode="clip")


@lowering("GatherElements", since=11, folds=True, raw=("indices",))
def gather_elements(ctx: Context, data: Array, indices: Tensor, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    index = element_index(ctx, data, indices, axis)
    if is_known(data):
        return np.asarray(data[index])
    # Unlike general indexing, this builds no coordinates for the other axes.
    region = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
    return jnp.take_along_axis(data[region], index[axis], axis, mode="clip")


@lowering("GatherND", since=11, folds=True, raw=("indices",))
def gather_nd(ctx: Context, data: Array, indices: Tensor, *, batch_dims: int = 0) -> Array:
    if indices.shape[-1] == 0:
        raise ValueError("the last axis of the indices is empty")
    index = tuple_index(ctx, data, indices, batch_dims)
    return data[index] if is_known(data) else data.at[index].get(mode="clip")
