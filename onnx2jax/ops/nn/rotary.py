"""Rotary position embeddings, with their angles given or looked up by position."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.attention import merge_heads, rotate, split_heads
from onnx2jax.lowering import Context, lowering
from onnx2jax.ops.attributes import Ints, choose
from onnx2jax.ops.tensor.indexing import check_bounds
from onnx2jax.padding import Call, Padded, capacity, padding_rule, require
from onnx2jax.padding.values import broadcasts_to, fixed_along, masked, with_sizes
from onnx2jax.sizes.expressions import fixed


@lowering("RotaryEmbedding", since=23, untrained=("cos", "sin"), keeps="shape")
def rotary_embedding(
    ctx: Context,
    x: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    position_ids: jax.Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> jax.Array:
    packed = x.ndim == 3
    if packed and num_heads < 1:
        raise ValueError("an input of rank 3 needs num_heads")
    heads = x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads) if packed else x
    if 2 * cos.shape[-1] != (width := rotary_embedding_dim or heads.shape[-1]):
        raise ValueError(f"it rotates {width} features, but has {cos.shape[-1]} angles")
    if position_ids is not None:
        check_bounds(ctx, position_ids, cos.shape[0], from_end=False)
        cos, sin = (jnp.take(table, position_ids, axis=0) for table in (cos, sin))
    cos, sin = (jnp.expand_dims(table, 2 if packed else 1) for table in (cos, sin))
    return rotate(heads, cos, sin, interleaved=bool(interleaved)).reshape(x.shape)


@lowering("RotaryEmbedding", domain="com.microsoft", untrained=("cos_cache", "sin_cache"))
def contrib_rotary_embedding(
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
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * half))
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + jnp.arange(heads.shape[2], dtype=jnp.int32)
    y = rotated(ctx, heads, position_ids, cos_cache[:, :half], sin_cache[:, :half], interleaved)
    return y if x.ndim == 4 else merge_heads(y)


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
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * half))
    y = rotate(heads, cos, sin, interleaved=bool(interleaved))
    return y if x.ndim == 4 else merge_heads(y)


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


@padding_rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")
def padded_rotary_embedding(call: Call) -> Any:
    shape, ids = call["x"].shape, call["position_ids"]
    rows = shape[0], shape[-2]
    if ids is None:
        for name in ("cos", "sin"):
            require(call[name].ndim == 3)
            broadcasts_to(call[name].shape, (*rows, fixed(call[name].shape[-1])))
    elif call.node.op_type == "MRotaryEmbedding":
        broadcasts_to(ids.shape, (3, *rows))
    elif ids.ndim == 2 or call.node.is_op("RotaryEmbedding"):
        require(ids.ndim == 2)
        broadcasts_to(ids.shape, rows)
    else:  # it is the first position alone
        steps = jnp.arange(capacity(rows[1]), dtype=np.int32)
        ids = Padded(call.padded(ids).array.reshape(1, 1) + steps, (1, rows[1]))
    x = fixed_along(call["x"], [1, 3] if len(shape) == 4 else [2])
    changes = {name: call[name] for name in ("cos", "sin")} if ids is None else {}
    return with_sizes(call.run(x=x, position_ids=masked(ids, 0), **changes), x.shape)
