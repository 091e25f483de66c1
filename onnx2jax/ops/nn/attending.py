"""Attention for the operators that do it whole, by a fused kernel where one applies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.dtypes import DType
from onnx2jax.kernels.attention import Attended, attention
from onnx2jax.kernels.attention_kernels import Attention
from onnx2jax.kernels.blocks import Block
from onnx2jax.kernels.native.attention import Heads
from onnx2jax.kernels.table import CUDNN_ATTENTION, NATIVE_ATTENTION
from onnx2jax.lowering import Context, Tensor
from onnx2jax.ops.dispatch import by_cudnn
from onnx2jax.ops.native import native_kernel, natively
from onnx2jax.ops.nn.filled import FEW_ROWS, times_filled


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
    """As `kernels.attention.attention`. The keys and values may come from a cache.

    If the context has an extent, it is the number of keys that are filled, and `allowed` must
    forbid the others.
    """
    if ctx.extent is not None:
        [length] = ctx.extent.inputs
        if query.shape[1] * query.shape[2] <= FEW_ROWS * key.shape[1]:
            unusual["times"] = partial(times_filled, ctx, length)
        else:
            is_filled = jnp.arange(key.shape[2], dtype=np.int32)[:, None] < length
            key, value = (jnp.where(is_filled, x, 0) for x in (key, value))
    result = attention(query, key, value, scale=scale, bias=bias, allowed=allowed, **unusual)
    is_usual = all(x is None or (isinstance(x, float) and x == 0) for x in unusual.values())
    if not ((ctx.native or ctx.cudnn) and is_usual):
        return result
    factor, fill = jnp.float32(scale), np.array(-np.inf, np.float32)
    kept = allowed(Block(None, query.shape[2]))
    if kept is not None and bias is not None:  # no bias may count where a key is not allowed
        bias = jnp.where(kept, bias, 0)
    job = Attention(query, key.mT, value, factor, False, kept, fill, bias, True)
    heads, output = Heads(job, cached), result.output
    if native_kernel(ctx, NATIVE_ATTENTION, heads, ()):
        output = natively(ctx, NATIVE_ATTENTION, heads, plain=_plain)
    dtype = jnp.promote_types(key.dtype, value.dtype)  # an operator may have widened the query
    return result._replace(output=in_half_precision(ctx, job, dtype, output, scale))


def _plain(ctx: Context, heads: Heads) -> jax.Array:
    job = heads.attention
    assert job.scale is not None

    def allowed(queries: Block) -> jax.Array | None:
        return None if job.kept is None else queries.of(job.kept)

    operands = job.query, job.transposed_key.mT, job.value
    return attention(*operands, scale=job.scale, bias=job.bias, allowed=allowed).output


def in_half_precision(
    ctx: Context, job: Attention, dtype: DType, twin: jax.Array, scale: Tensor | float
) -> jax.Array:
    """The job's result from cuDNN where that applies, and else `twin`. The file says `dtype`.

    `scale` is the job's, as far as it is known while tracing.
    """
    if dtype == jnp.float32 and ctx.options.precision == "bfloat16":
        dtype = jnp.dtype(jnp.bfloat16)
    if not ctx.cudnn or dtype not in (jnp.float16, jnp.bfloat16):
        return twin
    # cuDNN gets queries that are scaled already, and float16 may not hold larger ones.
    if dtype == jnp.float16 and not _shrinks(scale, job.divide):
        return twin
    q, k, v = (x.astype(dtype) for x in (job.query, job.transposed_key, job.value))
    return by_cudnn(ctx, CUDNN_ATTENTION, replace(job, query=q, transposed_key=k, value=v), twin)


def _shrinks(scale: Tensor | float, divide: bool) -> bool:
    if not isinstance(scale, int | float | np.ndarray):
        return False
    size = np.abs(scale)
    return bool(np.all(size >= 1 if divide else size <= 1))
