"""TopK. Of equal values, the one with the lower index comes first."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import Array, Tensor, is_known, lowering, namespace, normalize_axis


@lowering("TopK", since=10, folds=True, host=True, static=("k",))
def top_k(
    x: Array, k: NDArray, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    axis, count = normalize_axis(axis, x.ndim), k.item()
    if isinstance(spare := x.shape[axis] - count, int) and (spare < 0 or count < 0):
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    xp = namespace(x)
    keys = xp.moveaxis(x, axis, -1).astype(dtypes.accumulator(x.dtype))
    if is_known(x):
        order: Tensor = np.argsort(_inverted(keys) if largest else keys, kind="stable")[..., :count]
    else:
        keys = keys if largest else _inverted(keys)
        if dtypes.is_float(x.dtype):
            # XLA ranks 0 above -0, and a NaN by its sign. NumPy's order puts NaN last.
            keys = jnp.where(keys == 0, 0, jnp.where(jnp.isnan(keys), -np.nan, keys))
        order = lax.top_k(keys, count)[1].astype(dtypes.canonical(np.int64))
    indices = xp.moveaxis(order, -1, axis)
    return xp.take_along_axis(x, indices, axis), indices


@lowering("TopK", folds=True)
def top_k_1(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


def _inverted(keys: Array) -> Array:
    """Keys in the opposite order. Negating would fail for unsigned and for the lowest integers."""
    return -keys if dtypes.is_float(keys.dtype) else ~keys
