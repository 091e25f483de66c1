"""Values that are known while tracing. They are NumPy arrays, in their true ONNX dtype.

Under `jax.export`, a shape may hold symbolic dimensions, and is then an object array.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray

#: Anything with a shape and a dtype: a JAX or NumPy array, a Weight or a ChannelsLast.
Tensor: TypeAlias = Any

#: The most elements that are worth computing in NumPy and embedding in a program.
FOLD_LIMIT = 1024


def is_known(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_known, value))
    return value is None or isinstance(value, (np.ndarray, np.generic, dict))


def is_small(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_small, value))
    return not isinstance(value, np.ndarray) or value.size <= FOLD_LIMIT


def is_symbolic(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and not dtypes.is_string(value)


def is_host_only(value: Any) -> bool:
    """Whether XLA has no way to hold the value: strings, maps, 6-bit floats, or sequences."""
    if isinstance(value, list):
        return any(map(is_host_only, value))
    if isinstance(value, np.ndarray) and dtypes.is_float6(value.dtype):
        return True
    return isinstance(value, dict) or dtypes.is_string(value)


def namespace(*values: Any) -> Any:
    """NumPy if all the values are known, otherwise `jax.numpy`."""
    return np if all(map(is_known, values)) else jnp


def dims(value: NDArray) -> list[Any]:
    """A static tensor as a flat list of Python numbers or symbolic dimensions."""
    return list(value.reshape(-1).tolist())


def shape_tensor(sizes: Any) -> NDArray:
    """An int64 array of the sizes, or an object array if one of them is symbolic."""
    array = np.array(sizes, object)
    return array if any(map(jax.export.is_symbolic_dim, array.flat)) else array.astype(np.int64)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def to_jax(array: NDArray) -> jax.Array:
    if is_symbolic(array):
        return jnp.array(array.tolist(), dtypes.canonical(np.int64))
    if array.size > 1 and 0 in array.strides:
        # Expand and ConstantOfShape give views, which XLA should broadcast and not store.
        core = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        return jnp.broadcast_to(jnp.asarray(dtypes.narrow(core)), array.shape)
    return jnp.asarray(dtypes.narrow(array))
