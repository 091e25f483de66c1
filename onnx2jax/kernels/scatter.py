"""Multiplying at indices that may repeat, for which JAX has no derivative."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.kernels import loops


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

    # Each turn doubles the number of rows that a product takes in.
    turns, own = (
        places.size.bit_length() if isinstance(places.size, int) else 31,
        jnp.arange(places.size),
    )

    def doubled(products: jax.Array, reach: jax.Array) -> tuple[jax.Array, None]:
        before = jnp.maximum(own - reach, 0)
        joins = (own >= reach) & (places[before] == places)
        return products * jnp.where(joins[:, None], products[before], 1), None

    products, _ = loops.scan(doubled, rows, 1 << jnp.arange(turns))
    is_last = jnp.diff(places, append=total) != 0
    ones = jnp.ones((total, rows.shape[1]), data.dtype)
    return ones.at[jnp.where(is_last, places, total)].set(products, mode="drop").reshape(data.shape)
