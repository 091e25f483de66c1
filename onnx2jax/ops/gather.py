"""Reading by index. At run time, an index out of range gives NaN, or an extreme integer."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.lowering import Context, Tensor, is_known, lowering, normalize_axis
from onnx2jax.lowering.static import is_symbolic


@lowering("Gather", folds=True, raw=("indices",))
def gather(ctx: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    if is_known([data, indices]):
        return np.take(data, indices, axis)
    if is_known(indices) and not is_symbolic(indices) and isinstance(size := data.shape[axis], int):
        if (outside := (indices < -size) | (indices >= size)).any():
            raise IndexError(f"index {indices[outside].flat[0]} is outside an axis of size {size}")
        if indices.ndim == 0:
            return lax.index_in_dim(data, indices.item(), axis, keepdims=False)
    return jnp.take(data, ctx.array(indices), axis)
