"""Reading by index. At run time, an index out of range gives NaN, or an extreme integer."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.lowering import INTERNAL, Context, Tensor, is_known, lowering, normalize_axis
from onnx2jax.lowering.static import is_symbolic
from onnx2jax.ops.tensor.indexing import check_bounds, element_index, tuple_index


@lowering("Gather", folds=True, raw=("indices",))
def gather(ctx: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    check_bounds(indices, size)
    if is_known([data, indices]):
        ctx.reserve(data.shape[:axis] + indices.shape + data.shape[axis + 1 :], data.dtype)
        return np.take(data, indices, axis)
    if (
        is_known(indices)
        and indices.ndim == 0
        and not is_symbolic(indices)
        and isinstance(size, int)
    ):
        return lax.index_in_dim(data, indices.item(), axis, keepdims=False)
    return jnp.take(data, ctx.array(indices), axis)


@lowering("OnePosition", domain=INTERNAL, folds=True, raw=("index", "operands"))
def one_position(ctx: Context, index: Tensor, *operands: Tensor, axis: int) -> tuple[Tensor, ...]:
    """A Gather's index and the operands that broadcast to its data, cut to what it will read."""
    # Ranks show only now, and the axis may turn out to be the last, along which the layers mix.
    rank = max((x.ndim for x in operands), default=0)
    if all({*x.shape} <= {1} for x in operands if x.ndim == rank):
        return index, *operands  # it may be a bound or a scale, whose rank does not count
    back = axis - rank if axis >= 0 else axis
    lengths = [x.shape[back] if x.ndim >= -back > 1 else 1 for x in operands]
    sizes = {*lengths} - {1}
    size = sizes.pop() if len(sizes) == 1 else None
    if not (isinstance(size, int) and is_known(index) and -size <= index < size):
        return index, *operands  # where they are at fault, the nodes themselves will say so
    start = int(index) % size
    position = (..., slice(start, start + 1), *[slice(None)] * (-back - 1))
    cut = (x if n == 1 else ctx.plain(x)[position] for x, n in zip(operands, lengths, strict=True))
    return np.zeros_like(index), *cut


@lowering("GatherElements", since=11, folds=True, raw=("indices",))
def gather_elements(ctx: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    index = element_index(ctx, data, indices, axis)
    if is_known(data):
        return data[index]
    # Unlike general indexing, this builds no coordinates for the other axes.
    region = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
    return jnp.take_along_axis(data[region], index[axis], axis, mode="fill")


@lowering("GatherND", since=11, folds=True, raw=("indices",))
def gather_nd(ctx: Context, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.shape[-1] == 0:
        raise ValueError("the last axis of the indices is empty")
    index = tuple_index(ctx, data, indices, batch_dims)
    return data[index] if is_known(data) else data.at[index].get(mode="fill")
