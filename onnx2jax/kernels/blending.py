"""Weighted sums of an axis's elements, as a resampling filter makes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels import loops

# Up to this many taps are written out, so that they fuse. Each adds to the compile.
_MOST_UNROLLED = 16
_AT_ONCE = 2  # a filter has as many taps on each side


def blended(
    x: jax.Array, axis: int, indices: Any, weights: Any, *, skips_zeros: bool, taps: Any = None
) -> jax.Array:
    """`indices` and `weights` are (taps, outputs). The sum has the type `sum_type(x.dtype)`.

    If it `skips_zeros`, a weight of zero does not multiply a NaN or an infinity. A traced number of
    `taps` says that only so many have weights, which is an even number.
    The sum then has no gradient.
    """
    wide = sum_type(x.dtype)
    weights = weights.astype(wide).reshape(*weights.shape, *(1,) * (x.ndim - axis - 1))

    def term(index: Any, weight: Any) -> jax.Array:
        product = jnp.take(x, index, axis, mode="clip").astype(wide) * weight
        return jnp.where(weight != 0, product, 0) if skips_zeros else product

    def plus(total: jax.Array, rows: Any) -> jax.Array:
        return sum(map(term, *rows), total)

    if taps is None and len(indices) <= _MOST_UNROLLED:
        return plus(term(indices[0], weights[0]), (indices[1:], weights[1:]))
    zeros = jnp.zeros((*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :]), wide)
    steps = len(indices) // _AT_ONCE
    groups = [
        y[: steps * _AT_ONCE].reshape(steps, _AT_ONCE, *y.shape[1:]) for y in (indices, weights)
    ]
    if taps is None:
        return loops.scan(lambda total, rows: (plus(total, rows), None), zeros, groups)[0]
    total: jax.Array = lax.fori_loop(
        0, taps // _AT_ONCE, lambda at, total: plus(total, [x[at] for x in groups]), zeros
    )
    return total


def sum_type(dtype: dtypes.DType) -> dtypes.DType:
    if dtypes.is_float(dtype):
        return dtypes.accumulator(dtype)
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtypes.double()
