"""The casts that passes put around nodes, to compute them in another precision."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.lowering import INTERNAL, Context, Tensor, lowering


@lowering("ToBfloat16", domain=INTERNAL, elementwise=True)
def to_bfloat16(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x


@lowering("FromBfloat16", domain=INTERNAL, raw=("product",), shape_only=("like",))
def from_bfloat16(ctx: Context, product: Tensor, like: Tensor) -> Tensor:
    layout, [stored] = ctx.stored(product)
    return layout.wrap(stored.astype(dtypes.canonical(like.dtype)))


@lowering("Convert", domain=INTERNAL, elementwise=True, folds=True)
def convert(x: Tensor, *, dtype: str) -> Tensor:
    """Unlike Cast, it leaves XLA free to skip a rounding."""
    return x.astype(dtype)
