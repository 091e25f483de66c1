"""Rotary position embedding, with its angles looked up by position."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels import attention as kernel
from onnx2jax.kernels.rotary import rotate
from onnx2jax.lowering import lowering


@lowering("RotaryEmbedding", domain="com.microsoft", untrained=("cos_cache", "sin_cache"))
def rotary_embedding(
    x: jax.Array,
    position_ids: jax.Array,
    cos_cache: jax.Array,
    sin_cache: jax.Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lifts a check on the length
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # onnxruntime reads it and never applies it
) -> jax.Array:
    half = rotary_embedding_dim // 2 or cos_cache.shape[1]
    heads = x if x.ndim == 4 else kernel.split_heads(x, num_heads or x.shape[2] // (2 * half))
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + jnp.arange(heads.shape[2], dtype=jnp.int32)
    y = rotated(heads, position_ids, cos_cache[:, :half], sin_cache[:, :half], interleaved)
    return y if x.ndim == 4 else kernel.merge_heads(y)


def rotated(
    x: jax.Array, positions: jax.Array, cos_cache: jax.Array, sin_cache: jax.Array, interleaved: int
) -> jax.Array:
    """`x` is (batch, heads, positions, features), and `positions` is (batch, positions)."""
    cos, sin = (jnp.take(table, positions, 0)[:, None] for table in (cos_cache, sin_cache))
    return rotate(x, cos, sin, interleaved=bool(interleaved))
