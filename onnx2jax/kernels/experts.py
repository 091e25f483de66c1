"""A mixture of experts, in which a token costs only what its own experts do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MOST_ROWS = 128


def mixed(
    expert: Callable[[jax.Array, jax.Array], jax.Array],
    count: int,
    x: jax.Array,
    chosen: jax.Array,
    shares: jax.Array,
) -> jax.Array:
    """For each row of `x`, the sum of its `shares` of the results of its `chosen` experts.

    `expert(index, rows)` runs one of the `count`. Rows are sorted into blocks of one expert each,
    so that a loop over the blocks reads no other weights.
    """
    tokens, each = chosen.shape
    size = min(max(tokens * each // count, 1), _MOST_ROWS)
    blocks = (tokens * each + count * (size - 1)) // size
    is_its = jax.nn.one_hot(experts := chosen.reshape(-1), count, dtype=np.int32)
    capacities = -(-is_its.sum(0, np.int32) // size) * size
    ranks = jnp.take_along_axis(is_its.cumsum(0), experts[:, None], 1)[:, 0] - 1
    places = (capacities.cumsum() - capacities)[experts] + ranks
    rows = jnp.zeros((blocks * size, x.shape[1]), x.dtype).at[places].set(x.repeat(each, 0))
    owners = jnp.zeros(blocks, experts.dtype).at[places // size].set(experts)
    y = lax.map(lambda block: expert(*block), (owners, rows.reshape(blocks, size, x.shape[1])))
    y = lax.collapse(y, 0, 2)[places].reshape(tokens, each, y.shape[-1])
    mixture: jax.Array = (y * shares[..., None]).sum(1)
    return mixture
