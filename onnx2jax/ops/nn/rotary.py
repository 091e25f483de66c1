"""The standard RotaryEmbedding operator."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels.rotary import rotate
from onnx2jax.lowering import Context, lowering
from onnx2jax.ops.tensor.indexing import check_bounds


@lowering("RotaryEmbedding", since=23, untrained=("cos", "sin"))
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
