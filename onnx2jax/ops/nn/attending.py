"""Attention for the operators that do it whole, by the native kernel where that applies."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.attention import Attended, attention
from onnx2jax.kernels.attention_kernels import Attention
from onnx2jax.kernels.blocks import Block
from onnx2jax.kernels.native.attention import Heads
from onnx2jax.kernels.table import NATIVE_ATTENTION
from onnx2jax.lowering import Context
from onnx2jax.ops.dispatch import natively


def attend(
    ctx: Context,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    cached: bool,
    scale: float,
    bias: jax.Array | None,
    allowed: Callable[[Block], jax.Array | None],
    **unusual: Any,
) -> Attended:
    """As `kernels.attention.attention`. The keys and values may come from a cache."""
    result = attention(query, key, value, scale=scale, bias=bias, allowed=allowed, **unusual)
    is_usual = all(x is None or (isinstance(x, float) and x == 0) for x in unusual.values())
    if not (ctx.native and is_usual):
        return result
    factor, fill = jnp.float32(scale), jnp.float32(-np.inf)
    kept = allowed(Block(None, query.shape[2]))
    if kept is not None and bias is not None:  # no bias may count where a key is not allowed
        bias = jnp.where(kept, bias, 0)
    job = Heads(Attention(query, key.mT, value, factor, False, kept, fill, bias, True), cached)
    output = natively(ctx, NATIVE_ATTENTION, job, plain=lambda _: result.output)
    return result._replace(output=output)
