"""Key and value buffers of shape (batch, heads, capacity, features) that are partly filled."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels.padding import resized


def appended(past: jax.Array | None, new: jax.Array, start: jax.Array, capacity: int) -> jax.Array:
    """The first `start` rows of `past`, then `new`, then zeros. Each sequence has its own start.

    Unused rows may hold anything, and a NaN there would survive a weight of zero.
    """
    count = new.shape[2]
    offsets = jnp.arange(capacity, dtype=jnp.int32)[:, None] - start.reshape(-1, 1, 1, 1)
    if count == 0:
        rows = jnp.zeros((*new.shape[:2], capacity, new.shape[3]), new.dtype)
    else:
        rows = new if count == 1 else jnp.take_along_axis(new, offsets, 2, mode="clip")
        rows = jnp.where((offsets >= 0) & (offsets < count), rows, 0)
    if past is None or past.shape[2] == 0:
        return rows
    return jnp.where(offsets < 0, resized(past, capacity, 2), rows)


def to_capacity(x: jax.Array, capacity: int) -> jax.Array:
    """A mask or a bias with one column for each row of a buffer."""
    return resized(x, capacity, x.ndim - 1)


def of_beams(cache: jax.Array, sources: jax.Array, start: jax.Array) -> jax.Array:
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
    beams = jnp.where(jnp.arange(capacity) < start, to_capacity(sources, capacity), own)
    grouped = cache.reshape(*sources.shape[:2], heads, capacity, features)
    return jnp.take_along_axis(grouped, beams[:, :, None, :, None], 1).reshape(cache.shape)
