"""Key and value buffers of shape (batch, heads, capacity, features) that are partly filled."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from onnx2jax.kernels.concat_split import resized
from onnx2jax.lowering import Context
from onnx2jax.ops.tensor.indexing import check_bounds
from onnx2jax.padding import Call, same
from onnx2jax.padding.values import fixed_along, with_sizes
from onnx2jax.sizes.expressions import Dim, note_product

_NEVER = 2**30  # the position of a row that holds nothing


def appended(past: jax.Array | None, new: jax.Array, start: jax.Array, capacity: int) -> jax.Array:
    """The first `start` rows of `past`, then `new`, then zeros. Each sequence has its own start.

    Unused rows may hold anything, and a NaN there would survive a weight of zero.
    """
    count = new.shape[2]
    if count == capacity and (past is None or past.shape[2] == 0):  # a first prompt fills it
        return new
    offsets = jnp.arange(capacity, dtype=jnp.int32)[:, None] - start.reshape(-1, 1, 1, 1)
    if count == 0:
        rows = jnp.zeros((*new.shape[:2], capacity, new.shape[3]), new.dtype)
    else:
        rows = new if count == 1 else jnp.take_along_axis(new, offsets, 2, mode="clip")
        rows = jnp.where((offsets >= 0) & (offsets < count), rows, 0)
    if past is None or past.shape[2] == 0:
        return rows
    return jnp.where(offsets < 0, resized(past, capacity, 2), rows)


class SlidingCache(NamedTuple):
    """A buffer that drops its oldest positions when full. `starts` and `ends` are (batch, 1)."""

    capacity: int
    #: How many positions it drops at a time.
    step: int
    starts: jax.Array
    ends: jax.Array

    @staticmethod
    def of(past: jax.Array | None, size: int, starts: jax.Array, ends: jax.Array) -> "SlidingCache":
        capacity = 0 if past is None else past.shape[2]
        if not 0 < size <= capacity:
            raise ValueError(
                f"sliding_window_cache needs a past of at least local_window_size rows, which is "
                f"{size}, but it has {capacity}"
            )
        return SlidingCache(capacity, capacity - size + 1, starts, ends)

    def positions(self, count: int) -> jax.Array:
        """Those of the past's rows, and then of `count` new ones."""
        old = self._held(self.starts)
        new = self.starts + jnp.arange(count, dtype=jnp.int32)
        return jnp.concatenate([jnp.where(old < self.starts, old, _NEVER), new], 1)

    def joined(self, past: jax.Array | None, new: jax.Array) -> jax.Array:
        """The rows at those positions, with zeros for the unused ones."""
        if past is None or past.size == 0:  # a file may leave the number of features open
            past = jnp.zeros((*new.shape[:2], self.capacity, new.shape[3]), new.dtype)
        is_used = self.positions(new.shape[2]) < self.ends
        return jnp.where(is_used[:, None, :, None], jnp.concatenate([past, new], 2), 0)

    def kept(self, joined: jax.Array) -> jax.Array:
        """The buffer after this step."""
        held = self._held(self.ends)
        old, new = held - self._held(self.starts)[:, :1], held - self.starts + self.capacity
        rows = jnp.where(held < self.starts, old, new)[:, None, :, None]
        taken = jnp.take_along_axis(joined, rows, 2, mode="clip")
        return jnp.where((held < self.ends)[:, None, :, None], taken, 0)

    def _held(self, total: jax.Array) -> jax.Array:
        """The position of each row, after `total` tokens."""
        dropped = -(jnp.minimum(self.capacity - total, 0) // self.step) * self.step
        return dropped + jnp.arange(self.capacity, dtype=jnp.int32)


def of_beams(ctx: Context, cache: jax.Array, sources: jax.Array, start: jax.Array) -> jax.Array:
    """The buffer as the beams of a search read it. Its first axis runs over sequences and beams.

    `sources` is (sequences, beams, capacity), and says which beam wrote each row before `start`.
    """
    count, heads, capacity, features = cache.shape
    if sources.ndim != 3 or sources.shape[0] * sources.shape[1] != count:
        raise ValueError(
            f"cache_indirection must be (sequences, beams, capacity) with {count} beams in all, "
            f"but has shape {list(sources.shape)}"
        )
    own = jnp.arange(sources.shape[1], dtype=sources.dtype)[:, None]
    beams = jnp.where(jnp.arange(capacity) < start, resized(sources, capacity), own)
    check_bounds(ctx, beams, sources.shape[1], from_end=False)
    grouped = cache.reshape(*sources.shape[:2], heads, capacity, features)
    return jnp.take_along_axis(grouped, beams[:, :, None, :, None], 1).reshape(cache.shape)


def operands(call: Call) -> tuple[list[str], list[str]]:
    """The names of the new queries, keys and values that the node has, and those of its pasts."""
    new = [name for name in ("query", "key", "value") if call[name] is not None]
    return new, [name for name in ("past_key", "past_value") if call[name] is not None]


def _positions_axis(x: Any) -> int:
    return 2 if x.ndim == 4 else 1


def common_size(call: Call, names: list[str], *, batch: bool = False) -> Dim:
    """The number of positions that these inputs must all have, or else of rows."""
    tensors = [call[name] for name in names]
    return reduce(same, (x.shape[0 if batch else _positions_axis(x)] for x in tensors))


def cleared(call: Call, name: str) -> Any:
    """The input, with zeros at its padded positions."""
    x = call.padded(call[name])
    axis = _positions_axis(x)
    return fixed_along(x, {*range(1, x.ndim)} - {axis}).masked(0, [axis])


def padded_results(outputs: list[Any], batch: Dim, queries: Dim, keys: Dim) -> tuple[Any, ...]:
    """From the result, the present keys and values, and the scores."""
    note_product(batch, queries, keys, 2 * outputs[0].shape[-1])
    shapes = (batch, queries), (batch, 0, keys), (batch, 0, keys), (batch, 0, queries, keys)
    return tuple(with_sizes([y], shape)[0] for y, shape in zip(outputs, shapes, strict=False))
