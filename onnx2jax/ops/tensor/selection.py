"""Selecting as many elements as the values decide."""

import math

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import Array, lowering, namespace, normalize_axis


@lowering("NonZero", since=9, folds=True, host=True, static=("x",))
def nonzero(x: NDArray) -> NDArray:
    return np.ascontiguousarray(np.argwhere(x.astype(bool)).T, np.int64)


@lowering("Compress", since=9, folds=True, host=True, static=("condition",), moves="select")
def compress(data: Array, condition: NDArray, *, axis: int | None = None) -> Array:
    if axis is None:
        data, axis = data.reshape(-1), 0
    axis = normalize_axis(axis, data.ndim)
    if condition.ndim != 1:
        raise ValueError(f"its condition must have rank 1, not {condition.ndim}")
    return namespace(data).take(data, np.flatnonzero(condition[: data.shape[axis]]), axis)


@lowering("Unique", since=11, folds=True, host=True, static=("x",))
def unique(x: NDArray, *, axis: int | None = None, sorted: int = 1) -> tuple[NDArray, ...]:
    if axis is None:
        x = keys = x.reshape(-1)
        axis = 0
    else:
        axis = normalize_axis(axis, x.ndim)
        keys = _slice_ranks(np.moveaxis(x, axis, 0))
    _, first, inverse, counts = np.unique(keys, True, True, True)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), *(y.astype(np.int64) for y in (first, inverse, counts))


def _slice_ranks(x: NDArray) -> NDArray:
    """Integers that compare as the slices do. NumPy cannot compare slices of strings itself."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(len(x), math.prod(x.shape[1:]))
    return np.unique(ranks, return_inverse=True, axis=0)[1].reshape(-1)
