"""Changes of precision, and the barriers that keep XLA from fusing or regrouping arithmetic."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.lowering import INTERNAL, Array, Context, Tensor, is_known, lowering
from onnx2jax.support import compat


@lowering("ToBfloat16", domain=INTERNAL, elementwise=True)
def to_bfloat16(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x


@lowering("FromBfloat16", domain=INTERNAL, raw=("product",), shape_only=("like",))
def from_bfloat16(ctx: Context, product: Tensor, like: Tensor) -> Tensor:
    layout, [stored] = ctx.stored(product)
    return layout.wrap(stored.astype(dtypes.canonical(like.dtype)))


@lowering("Convert", domain=INTERNAL, elementwise=True, folds=True)
def convert(x: Array, *, dtype: str) -> Array:
    """Unlike Cast, it leaves XLA free to skip a rounding."""
    return x.astype(dtype)


@lowering("Rounded", domain=INTERNAL, elementwise=True, folds=True)
def rounded(x: Array) -> Array:
    return x if is_known(x) else compat.rounded(x)


@lowering(
    "Barrier", domain=INTERNAL, elementwise=True, folds=True, moves="merge", gradient="constant"
)
def barrier(ctx: Context, x: Array, *, cpu_only: bool) -> Array:
    return x if is_known(x) else ctx.barrier(x, cpu_only=cpu_only)
