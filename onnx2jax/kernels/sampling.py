"""Reading (batch, ..., channels) images between their pixels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray

#: Along one axis, the pixels that each point reads, as whole floats, and their weights.
Taps: TypeAlias = list[tuple[jax.Array, jax.Array]]
Points = TypeVar("Points", jax.Array, NDArray)


def nearest_taps(x: jax.Array) -> Taps:
    return [(jnp.rint(x), jnp.ones_like(x))]


def linear_taps(x: jax.Array) -> Taps:
    below = jnp.floor(x)
    return [(below, 1 - (x - below)), (below + 1, x - below)]


def cubic_taps(x: jax.Array) -> Taps:
    below, a = jnp.floor(x), -0.75
    t = x - below
    weights = (cubic_far(1 + t, a), cubic_near(t, a), cubic_near(1 - t, a), cubic_far(2 - t, a))
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def cubic_near(distance: Points, a: float) -> Points:
    """Keys' filter, for distances up to 1."""
    weights: Points = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return weights


def cubic_far(distance: Points, a: float) -> Points:
    """Keys' filter, for distances from 1 to 2."""
    weight: Points = a * (((distance - 5) * distance + 8) * distance - 4)
    return weight


def terms(images: jax.Array, batch: jax.Array, axes: Sequence[Taps]) -> Iterator[jax.Array]:
    """The weighted pixels, each (..., channels), that sum to the samples. Outside, they are 0."""
    sizes = images.shape[1:-1]
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        within = ((at >= 0) & (at < size) for at, size in zip(places, sizes, strict=True))
        pixels = images.at[(batch, *(at.astype(np.int32) for at in places))].get(mode="clip")
        weighted = pixels * reduce(jnp.multiply, weights)[..., None]
        yield jnp.where(reduce(jnp.logical_and, within)[..., None], weighted, 0)


def sample(images: jax.Array, batch: jax.Array, axes: Sequence[Taps]) -> jax.Array:
    return reduce(jnp.add, terms(images, batch, axes))


Sampler: TypeAlias = Callable[[int | jax.Array, jax.Array, Any], jax.Array]


def accumulate_fixed(
    sampler: Sampler, maximum: bool, count: int | jax.Array, images: jax.Array, geometry: Any
) -> jax.Array:
    """The sum or the maximum of `sampler(i, images, geometry)` for i below `count`."""

    def step(i: jax.Array, so_far: jax.Array) -> jax.Array:
        return (jnp.maximum if maximum else jnp.add)(so_far, sampler(i, images, geometry))

    result: jax.Array = lax.fori_loop(1, count, step, sampler(0 * count, images, geometry))
    return result


# JAX cannot transpose a loop with a run-time count, so the gradient, for the images only, is a
# second loop.
accumulate = jax.custom_vjp(accumulate_fixed, nondiff_argnums=(0, 1))


def _forward(sampler: Sampler, maximum: bool, *operands: Any) -> tuple[jax.Array, Any]:
    result = accumulate(sampler, maximum, *operands)
    return result, (result, *operands)


def _backward(sampler: Sampler, maximum: bool, saved: Any, cotangent: jax.Array) -> Any:
    result, count, images, geometry = saved

    def step(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        gradient, unspent = carry
        values, pull = jax.vjp(lambda x: sampler(i, x, geometry), images)
        if not maximum:
            return gradient + pull(unspent)[0], unspent
        share = jnp.where(jnp.isclose(values, result, rtol=1e-6, atol=0), unspent, 0)
        return gradient + pull(share)[0], unspent - share

    return None, lax.fori_loop(0, count, step, (jnp.zeros_like(images), cotangent))[0], None


accumulate.defvjp(_forward, _backward)
