"""TopK. Of equal values, the one with the lower index comes first."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import Array, Tensor, is_known, lowering, namespace, normalize_axis
from onnx2jax.lowering.values import shape_tensor
from onnx2jax.ops.math.reductions import greatest, least
from onnx2jax.padding import Call, Padded, capacity, padding_rule, require, traced
from onnx2jax.padding.call import lengths_within
from onnx2jax.padding.values import replaced


@lowering("TopK", since=10, folds=True, host=True, static=("k",), keeps="rank")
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


@lowering("TopK", folds=True, keeps="rank")
def top_k_1(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


@padding_rule("TopK")
def padded_top_k(call: Call) -> Any:
    x = call.lifted(call["x"])
    axis = normalize_axis(call["axis"], x.ndim)
    if call.bound:
        k = call.lifted(call["k"]).array.reshape(())
        is_wrong = (k < 0) | (k > traced(x.shape[axis]))
        call.context.refuse(is_wrong, "k {} does not fit its axis", k)
        count = call.counted(k, call.bound)
    else:
        [count] = lengths_within(call, "k", x.data.shape[axis])
        require(count <= x.shape[axis])
    # NaN ranks last either way, and of equal values the earlier comes first.
    worst = greatest if call["largest"] == 0 else least
    x = x.masked(np.nan if dtypes.is_float(x.dtype) else worst(x.dtype), [axis])
    most = jax.core.min_dim(capacity(count), x.data.shape[axis])
    outputs = call.run(x=x, k=shape_tensor([most]) if call.node.input(1) else most)
    return tuple(y if y is None else Padded.of(y, replaced(x.shape, axis, count)) for y in outputs)


def _inverted(keys: Array) -> Array:
    """Keys in the opposite order. Negating would fail for unsigned and for the lowest integers."""
    return -keys if dtypes.is_float(keys.dtype) else ~keys
