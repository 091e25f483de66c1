"""The attention that `passes.attention` finds among a graph's plain operators."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels import attention as kernel
from onnx2jax.kernels.blocks import Block
from onnx2jax.kernels.matmul import matmul
from onnx2jax.lowering import INTERNAL, Context, lowering, normalize_axis
from onnx2jax.ops.nn.softmax import along_axis, from_axis_on


@lowering("SpelledAttention", domain=INTERNAL)
def spelled_attention(
    ctx: Context,
    query: jax.Array,
    transposed_key: jax.Array,
    value: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    divide: bool,
    axis: int,
    flatten: bool,
    clear_nan: bool,
) -> jax.Array:
    def scored(query: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
        products = kernel.batched(query, transposed_key)
        if scale is not None:
            products = products / scale if divide else products * scale
        return products if bias is None else products + bias

    scores = scored(query, scale, bias)

    # Ranks and dtypes show only now, so the pattern may turn out to be something else.
    over_keys = normalize_axis(axis, scores.ndim) == scores.ndim - 1
    is_usual = min(query.ndim, transposed_key.ndim, value.ndim) >= 2 and scores.dtype == jnp.float32
    if not (over_keys and is_usual) or 0 in scores.shape:
        weights = (from_axis_on if flatten else along_axis)(jax.nn.softmax, scores, axis=axis)
        return matmul(jnp.where(jnp.isnan(weights), 0, weights) if clear_nan else weights, value)

    has_heads = (
        query.ndim == transposed_key.ndim == 4
        and transposed_key.mT.shape == value.shape
        and scores.shape == (*value.shape[:2], query.shape[2], value.shape[2])
        and query.shape[:2] == value.shape[:2]
    )
    suits_jax = has_heads and (scale is None or scale.size == 1)

    def attend(queries: Block) -> jax.Array:
        rows = queries.of(query)
        factor, added = (None if x is None else queries.of(x) for x in (scale, bias))
        masked_out = None
        if clear_nan and added is not None:  # such a row would make the gradients NaN
            masked_out = jnp.isneginf(jnp.atleast_1d(added)).all(axis=-1, keepdims=True)
            added = jnp.where(masked_out, 0, added)

        def by_hand() -> jax.Array:
            return kernel.softmax_times(scored(rows, factor, added), value, queries)

        def by_jax() -> jax.Array:
            scaled = rows * (1 if factor is None else 1 / factor if divide else factor)
            return kernel.library_attention(scaled, transposed_key.mT, value, added)

        y = ctx.by_platform(cpu=by_hand, other=by_jax) if suits_jax else by_hand()
        return y if masked_out is None else y * jnp.where(masked_out, 0, 1)

    y = kernel.by_queries(attend, scores.shape)
    if not clear_nan:
        return y
    # Where the values are finite, a NaN can only come from a row of NaN weights.
    return jnp.where(jnp.isnan(y) & jnp.isfinite(value).all(axis=-2, keepdims=True), 0, y)
