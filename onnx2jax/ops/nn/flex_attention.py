"""FlexAttention: attention whose scores and probabilities pass through subgraphs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.ir import Graph
from onnx2jax.kernels import attention as kernel
from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.discarding import as_a_whole
from onnx2jax.ops.nn.attention import attention_flops


@lowering("FlexAttention", domain="ai.onnx.preview", flops=attention_flops)
def flex_attention(
    ctx: Context,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: int | None = None,
) -> jax.Array:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    wide = dtypes.stash(k.dtype, softmax_precision)
    if score_mod is None and prob_mod is None:  # a subgraph sees all scores, so it rules out blocks
        softmax_dtype = wide if softmax_precision else None
        return kernel.attention(q, k, v, scale=scale, softmax_dtype=softmax_dtype).output
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly")
    k, v = (jnp.repeat(widened(x), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    precision = dtypes.from_onnx(softmax_precision) if softmax_precision else k.dtype

    def modified(x: jax.Array, graph: Graph | None) -> jax.Array:
        if graph is None:
            return x
        [result] = ctx.run(graph, [x.astype(dtypes.canonical(precision))])
        return widened(ctx.array(result))

    def guarded(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        """A query that sees no key gets NaN, which a Where may discard here or later."""
        if not ctx.under_transform:
            return function(*operands)
        ranking = function is jax.nn.softmax
        y: jax.Array = as_a_whole(lambda xs: [function(*xs)], [*operands], ranking=ranking)[0]
        return y

    scores = modified(widened(q) @ k.mT * scale, score_mod).astype(wide)
    probabilities = modified(guarded(jax.nn.softmax, scores), prob_mod)
    return guarded(jnp.matmul, probabilities, v).astype(q.dtype)
