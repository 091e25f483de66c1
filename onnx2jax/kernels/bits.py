"""Streams of unsigned fields, packed with the least significant bit first."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.kernels.concat_split import resized


def digits(values: jax.Array, radix: int, count: int, axis: int) -> jax.Array:
    """Each value along `axis` as its first `count` digits, the least significant first."""
    if count == 1:
        return values
    spread = jnp.expand_dims(values, axis + 1)
    if radix.bit_count() == 1:
        shifts = np.arange(count) * (radix.bit_length() - 1)
        parts = (spread >> _across(shifts, spread, axis + 1)) & (radix - 1)
    else:
        parts = spread // _places(radix, count, spread, axis + 1) % radix
    return lax.collapse(parts, axis, axis + 2)


def numbers(values: jax.Array, radix: int, count: int, axis: int) -> jax.Array:
    """The inverse of `digits`. Zeros complete the last group."""
    if count == 1:
        return values
    groups = -(-values.shape[axis] // count)
    shape = (*values.shape[:axis], groups, count, *values.shape[axis + 1 :])
    grouped = resized(values, groups * count, axis).reshape(shape)
    return (grouped * _places(radix, count, grouped, axis + 1)).sum(axis + 1, values.dtype)


def regrouped(fields: jax.Array, width: int, new_width: int, axis: int) -> jax.Array:
    """The same stream of bits, cut into fields of another width. The dtype must hold both."""
    unit = math.gcd(width, new_width)
    return numbers(
        digits(fields, 1 << unit, width // unit, axis), 1 << unit, new_width // unit, axis
    )


def _places(radix: int, count: int, like: jax.Array, axis: int) -> jax.Array:
    return _across(np.uint64(radix) ** np.arange(count, dtype=np.uint64), like, axis)


def _across(values: np.typing.NDArray[np.integer], like: jax.Array, axis: int) -> jax.Array:
    return jnp.asarray(values.astype(like.dtype)).reshape(-1, *[1] * (like.ndim - axis - 1))
