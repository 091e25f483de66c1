"""Computing a result a block at a time, where all at once would take too much scratch memory."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels import loops

#: Work with up to this many scratch values is done at once, which XLA fuses with its neighbours.
MOST_AT_ONCE = 1 << 24
#: What a block aims for. The allocator maps a buffer of over 32 MB afresh in every call.
PER_BLOCK = 1 << 21


class Block(NamedTuple):
    """Some consecutive rows of the result."""

    start: jax.Array | None  # None for all of them
    size: int

    def of(self, x: jax.Array, axis: int = -2) -> jax.Array:
        """These rows of an operand. One that is broadcast along the axis stays as it is."""
        if self.start is None or x.ndim < -axis or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)


def known_product(sizes: Iterable[int]) -> int:
    """A symbolic size counts as 1, the least that it may be."""
    return math.prod(size for size in sizes if isinstance(size, int))


def block_size(rows: int, per_row: int, *, least: int = 1) -> int:
    """How many rows to compute at a time, if each takes `per_row` scratch values."""
    if not isinstance(rows, int) or rows * per_row <= MOST_AT_ONCE:
        return rows
    return min(max(PER_BLOCK // per_row, least), rows)


def by_blocks(compute: Callable[[Block], jax.Array], rows: int, size: int, axis: int) -> jax.Array:
    """The results for blocks of at most `size` rows, joined along the axis."""
    if size == rows or (isinstance(rows, int) and size > rows):
        return compute(Block(None, rows))
    count = (rows + size - 1) // size
    size = -(-rows // count) if isinstance(rows, int) else jax.core.min_dim(size, rows)
    # The last block overlaps the one before it, so that all have one shape without padding.
    starts = jnp.minimum(jnp.arange(count, dtype=jnp.int32) * size, rows - size)
    # A gradient computes each block again, or it would keep the scratch values of them all.
    block = jax.checkpoint(lambda start: compute(Block(start, size)), prevent_cse=False)

    def step(result: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        return lax.dynamic_update_slice_in_dim(result, block(start), start, axis), None

    [part] = jax.make_jaxpr(block)(jnp.int32(0)).out_avals
    shape = list(part.shape)
    shape[axis] = rows
    sharding = part.sharding if any(part.sharding.spec) else None
    return loops.scan(step, jnp.zeros(shape, part.dtype, out_sharding=sharding), starts)[0]
