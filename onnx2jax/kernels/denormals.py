"""Arithmetic on floats that may be denormal.

XLA moves such a number unchanged, but computes with it as if it were 0. So these functions read and
write its bits, and compute on its product with `SCALE`, which is a normal number.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels.normalization import widened
from onnx2jax.support import compat

#: A number is small if its product with this is below 1. Beside any other, a denormal rounds away.
SCALE = 2.0**64

_Binary = Callable[[jax.Array, jax.Array], Any]
_Arrays = tuple[jax.Array, ...]


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"int{dtypes.bits(x.dtype)}")


def _step(dtype: dtypes.DType) -> float:
    """The scaled distance between two denormals."""
    info = jnp.finfo(dtype)
    return math.ldexp(SCALE, info.minexp - info.nmant)


@jax.custom_jvp
def scaled_up(x: jax.Array) -> jax.Array:
    """`x * SCALE`, in float32 or wider."""
    bits, wide = _bits(x), widened(x)
    steps = bits & jnp.iinfo(bits.dtype).max
    size = steps.astype(wide.dtype) * _step(x.dtype)
    is_denormal = steps < 1 << jnp.finfo(x.dtype).nmant
    return jnp.where(is_denormal, jnp.where(bits < 0, -size, size), wide * SCALE)


scaled_up.defjvps(lambda dx, y, x: widened(dx) * SCALE)


@jax.custom_jvp
def scaled_down(scaled: jax.Array, where: jax.Array, others: jax.Array) -> jax.Array:
    """`scaled / SCALE` where asked, and else `others`, whose shape and dtype the result has."""
    normal = _bits((scaled / SCALE).astype(others.dtype))
    steps = jnp.rint(abs(scaled) / _step(others.dtype))
    denormal = steps.astype(normal.dtype) | (normal & jnp.iinfo(normal.dtype).min)
    bits = jnp.where(steps <= 2.0 ** jnp.finfo(others.dtype).nmant, denormal, normal)
    return lax.bitcast_convert_type(jnp.where(where, bits, _bits(others)), others.dtype)


@scaled_down.defjvp
def _(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    y = scaled_down(*primals)
    return y, jnp.where(primals[1], (tangents[0] / SCALE).astype(y.dtype), tangents[2])


def _is_small(x: jax.Array) -> jax.Array:
    return abs(widened(x)) < 1 / SCALE


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` with its small elements scaled up, and where those are."""
    small = _is_small(x)
    return jnp.where(small, scaled_up(x), widened(x)), small


def _factor(small: jax.Array, value: float, like: jax.Array) -> jax.Array:
    return jnp.where(small, jnp.asarray(value, like.dtype), 1)


def log(x: jax.Array) -> jax.Array:
    scaled, small = _split(x)
    y = jnp.log(scaled)
    return jnp.where(small, y - math.log(SCALE), y).astype(x.dtype)


def sqrt(x: jax.Array) -> jax.Array:
    scaled, small = _split(x)
    return (jnp.sqrt(scaled) * _factor(small, SCALE**-0.5, scaled)).astype(x.dtype)


def power(raised: _Binary, x: jax.Array, exponent: jax.Array) -> jax.Array:
    scaled, small = _split(x)
    factor = _factor(small, 1 / SCALE, scaled)
    y: jax.Array = raised(scaled, exponent) * raised(factor, exponent)
    return y.astype(x.dtype)


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    (x, a_small), (y, b_small) = _split(a), _split(b)
    product = x * y
    scaled = product * _factor(a_small & b_small, 1 / SCALE, product)
    return scaled_down(scaled, a_small | b_small, product.astype(a.dtype))


def divide(divided: _Binary, a: jax.Array, b: jax.Array) -> jax.Array:
    (x, a_small), (y, b_small) = _split(a), _split(b)
    # JAX's slope for the divisor has its square, which would be 0.
    quotient = jax.custom_jvp(divided)
    quotient.defjvps(lambda dx, z, x, y: dx / y, lambda dy, z, x, y: dy * -(compat.rounded(z) / y))
    z = quotient(*jnp.broadcast_arrays(x, y))
    others = z * _factor(b_small & ~a_small, SCALE, z)
    return scaled_down(z, a_small & ~b_small, others.astype(a.dtype))


def compare(holds: _Binary, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(_is_small(a) & _is_small(b), holds(scaled_up(a), scaled_up(b)), holds(a, b))


def cast(x: jax.Array, converted: jax.Array) -> jax.Array:
    """`converted`, which is `x` as another float, with the small elements made good."""
    return scaled_down(scaled_up(x).astype(widened(converted).dtype), _is_small(x), converted)
