"""Attention and rotary embeddings that an exporter has spelled out."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.attention_kernels import Attention
from onnx2jax.kernels.kinks import straight_through
from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.table import ATTENTION
from onnx2jax.lowering import INTERNAL, Context, Tensor, dims, lowering
from onnx2jax.lowering.discarding import with_slopes_of
from onnx2jax.ops.contrib.group_query_attention import cache_capacity, group_query_attention
from onnx2jax.ops.dispatch import run_job
from onnx2jax.ops.nn.attending import half_precision
from onnx2jax.ops.tensor.slicing import slice_1

_LAST = 2**31 - 1


@lowering("Attention", domain=INTERNAL, raw=("scale", "fill"), guards_itself=True)
def fused_attention(
    ctx: Context,
    query: jax.Array,
    transposed_key: jax.Array,
    value: jax.Array,
    scale: Tensor | None = None,
    mask: jax.Array | None = None,
    fill: Tensor | None = None,
    bias: jax.Array | None = None,
    *,
    divide: bool,
    hide: bool,
    clear_nan: bool,
) -> jax.Array:
    """A score is `fill` where the mask is true if it is to `hide`, and else where it is false."""
    q, k, v = map(widened, (query, transposed_key, value))
    kept = ~mask if hide and mask is not None else mask
    job = Attention(q, k, v, ctx.array(scale), divide, kept, ctx.plain(fill), bias, clear_nan)
    half = half_precision(ctx, query.dtype, 1 if scale is None else scale, divide=divide)
    y = run_job(ctx, ATTENTION, replace(job, half=half, extent=ctx.extent))
    if ctx.node.discardable and ctx.under_transform:
        finite = replace(_without_nans(job), extent=ctx.extent)
        y = with_slopes_of(y, run_job(ctx, ATTENTION, finite))
    if clear_nan:  # where the values are finite, a NaN can only come from a row of NaN weights
        y = jnp.where(jnp.isnan(y) & jnp.isfinite(v).all(axis=-2, keepdims=True), 0, y)
    return y.astype(query.dtype)


def _without_nans(job: Attention) -> Attention:
    """The job to take derivatives of. Minus infinity must go on masking keys, and whole rows."""
    changes = {}
    for name in ("query", "transposed_key", "value", "scale", "fill", "bias"):
        if isinstance(x := getattr(job, name), jax.Array):
            is_sound = (x if name in ("fill", "bias") else abs(x)) < jnp.inf
            # To select among the cotangents too would slow a transformer's gradient by a sixth.
            changes[name] = straight_through(x, jnp.where(is_sound, x, 0))
    return replace(job, clears=True, **changes)  # type: ignore[arg-type]


@lowering("Rotary", domain=INTERNAL, static=("start", "end"), gradient="mixing")
def rotary(
    ctx: Context, x: jax.Array, cos: jax.Array, sin: jax.Array, start: NDArray, end: NDArray
) -> jax.Array:
    """`start` and `end` are both the middle. Exporters compute each from the shape."""
    wide = widened(x)
    second = ctx.array(slice_1(ctx, wide, starts=dims(start), ends=[_LAST], axes=[-1]))
    first = ctx.array(slice_1(ctx, wide, starts=[0], ends=dims(end), axes=[-1]))
    return (wide * cos + jnp.concatenate([-second, first], -1) * sin).astype(x.dtype)


# GroupQueryAttention in two parts, so that its total length stays out of the compile cache's key.
lowering("CacheCapacity", domain=INTERNAL, static=("total",), shape_only=("past",), host=True)(
    cache_capacity
)
lowering("GroupQueryAttention", domain=INTERNAL, shape_only=("total_sequence_length",))(
    group_query_attention
)
