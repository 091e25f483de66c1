"""Standardising along axes, in float32 or wider."""

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import dtypes


def widened(x: jax.Array) -> jax.Array:
    return x.astype(dtypes.accumulator(x.dtype))


def moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance, with the axes kept. Two passes, so a large mean loses nothing."""
    x = widened(x)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def standardize(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    mean, variance = moments(x, axes)
    return (widened(x) - mean) * lax.rsqrt(variance + epsilon)


def rms_normalize(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    return widened(x) * inverse_rms(x, axes, epsilon)


def inverse_rms(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    return lax.rsqrt(jnp.square(widened(x)).mean(axes, keepdims=True) + epsilon)


def root(x: jax.Array, degree: float = 2) -> jax.Array:
    """The root of a sum of powers. Its gradient at zero is zero, as for a norm in PyTorch."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))
