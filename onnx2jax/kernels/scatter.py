"""Multiplying at indices that may repeat, for which JAX has no derivative."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def multiplied_at(data: jax.Array, index: tuple[Any, ...], updates: jax.Array) -> jax.Array:
    """`index` has an array for each leading axis. An update that it puts outside is dropped."""
    return data.at[index].mul(updates, mode="drop")


@multiplied_at.defjvp
def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    data, index, updates = primals

    def product(data: jax.Array, updates: jax.Array) -> jax.Array:
        return data * _factors(data, index, updates)

    return multiplied_at(*primals), jax.jvp(product, (data, updates), tangents[::2])[1]


def _factors(data: jax.Array, index: tuple[Any, ...], updates: jax.Array) -> jax.Array:
    """The product of each element's updates. It divides by none, so any may be zero."""
    leading, rest = data.shape[: len(index)], data.shape[len(index) :]
    total = math.prod(leading)
    numbers = jnp.arange(total).reshape(leading)
    places = numbers.at[index].get(mode="fill", fill_value=total).ravel()
    order = jnp.argsort(places)
    places, rows = places[order], updates.reshape(places.size, math.prod(rest))[order]

    def joined(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return right[0], right[1] * jnp.where((left[0] == right[0])[:, None], left[1], 1)

    _, products = lax.associative_scan(joined, (places, rows))
    is_last = jnp.diff(places, append=total) != 0
    ones = jnp.ones((total, rows.shape[1]), data.dtype)
    return ones.at[jnp.where(is_last, places, total)].set(products, mode="drop").reshape(data.shape)
