"""Changes of precision, and the barriers that keep XLA from fusing or regrouping arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.lowering import INTERNAL, Array, Context, Tensor, is_known, lowering
from onnx2jax.lowering.registry import padding_rule
from onnx2jax.padding.broadcasting import padded_elementwise
from onnx2jax.padding.call import Call, carried
from onnx2jax.padding.values import Sized
from onnx2jax.support import compat


@lowering("ToBfloat16", domain=INTERNAL, elementwise=True)
def to_bfloat16(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x


@lowering("FromBfloat16", domain=INTERNAL, raw=("product",), shape_only=("like",))
def from_bfloat16(ctx: Context, product: Tensor, like: Tensor) -> Tensor:
    layout, [stored] = ctx.stored(product)
    return layout.wrap(stored.astype(dtypes.canonical(like.dtype)))


@padding_rule("onnx2jax.FromBfloat16")
def padded_from_bfloat16(call: Call) -> Any:
    x, like = call.inputs
    return carried(call.run(product=x, like=np.zeros((), like.dtype)), x.shape)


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


@padding_rule("onnx2jax.Barrier")
def padded_barrier(call: Call) -> Any:
    return call["x"] if isinstance(call["x"], Sized) else padded_elementwise(call)
