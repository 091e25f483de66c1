"""Rotary position embedding, with its angles looked up by position."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels import attention as kernel
from onnx2jax.kernels.attention import rotate
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.registry import padding_rule
from onnx2jax.ops.attributes import Ints, choose
from onnx2jax.ops.nn.rotary import padded_rotary_embedding
from onnx2jax.ops.tensor.indexing import check_bounds


@lowering("RotaryEmbedding", domain="com.microsoft", untrained=("cos_cache", "sin_cache"))
def rotary_embedding(
    ctx: Context,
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
    y = rotated(ctx, heads, position_ids, cos_cache[:, :half], sin_cache[:, :half], interleaved)
    return y if x.ndim == 4 else kernel.merge_heads(y)


@lowering("MRotaryEmbedding", domain="com.microsoft", untrained=("cos_cache", "sin_cache"))
def multimodal_rotary_embedding(
    ctx: Context,
    x: jax.Array,
    position_ids: jax.Array,
    cos_cache: jax.Array,
    sin_cache: jax.Array,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> jax.Array:
    """A token has a position in time, in height and in width, and each angle follows one."""
    half = rotary_embedding_dim // 2 or cos_cache.shape[1]
    if len(mrope_section) != 3 or sum(mrope_section) != half or min(mrope_section) < 0:
        raise ValueError(f"mrope_section must be 3 sizes that add up to {half}")
    if position_ids.ndim != 3 or len(position_ids) != 3:
        raise ValueError(f"position_ids must be (3, batch, length), but it is {position_ids.shape}")
    check_bounds(ctx, position_ids, cos_cache.shape[0], from_end=False)
    angles = np.arange(half)
    in_turn = np.where(angles // 3 < np.take(mrope_section, angles % 3), angles % 3, 0)
    followed = choose(
        "mrope_layout", mrope_layout, {0: np.repeat(range(3), mrope_section), 1: in_turn}
    )
    cos, sin = (
        jnp.take(table, position_ids, 0)[followed, :, :, angles].transpose(1, 2, 0)[:, None] * scale
        for table in (cos_cache, sin_cache)
    )
    heads = x if x.ndim == 4 else kernel.split_heads(x, num_heads or x.shape[2] // (2 * half))
    y = rotate(heads, cos, sin, interleaved=bool(interleaved))
    return y if x.ndim == 4 else kernel.merge_heads(y)


def rotated(
    ctx: Context,
    x: jax.Array,
    positions: jax.Array,
    cos_cache: jax.Array,
    sin_cache: jax.Array,
    interleaved: int,
) -> jax.Array:
    """`x` is (batch, heads, positions, features), and `positions` is (batch, positions)."""
    check_bounds(ctx, positions, cos_cache.shape[0], from_end=False)
    cos, sin = (jnp.take(table, positions, 0)[:, None] for table in (cos_cache, sin_cache))
    return rotate(x, cos, sin, interleaved=bool(interleaved))


padding_rule("com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")(
    padded_rotary_embedding
)
