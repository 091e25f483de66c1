"""Bringing an axis to a given size."""

import jax
from jax import lax


def resized(x: jax.Array, size: int, axis: int) -> jax.Array:
    """`x` cut, or padded with zeros, at the end of an axis."""
    if x.shape[axis] == size:
        return x
    config = [(0, size - x.shape[axis] if index == axis else 0, 0) for index in range(x.ndim)]
    return lax.pad(x, x.dtype.type(0), config)
