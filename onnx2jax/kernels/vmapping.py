"""Keeping a loop's or a branch's condition the same for all items under `jax.vmap`.

If it differs between them, JAX selects between whole states at every turn, and copies the weights
for each item.
"""

from typing import Any

import jax


@jax.custom_batching.custom_vmap
def _largest(x: jax.Array) -> jax.Array:
    return x.max()


@_largest.def_vmap
def _across_items(size: int, batched: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return largest(x), False


def largest(x: jax.Array) -> jax.Array:
    """The largest of some integers or flags, among those of all items."""
    y: jax.Array = _largest(x)
    return y
