"""Scaled dot-product attention over (batch, heads, positions, features), and rotary embeddings."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels.blocks import Block, block_size, by_blocks, known_product
from onnx2jax.kernels.matmul import matmul
from onnx2jax.kernels.normalization import widened

# From here on it is faster to divide the product by the softmax's sum than each weight.
_MANY_KEYS = 192
# Each block of queries repacks all keys and values, which fewer queries would not repay.
_FEWEST_QUERIES = 128


class Attended(NamedTuple):
    """The result, and the steps towards it. XLA drops those that go unused."""

    output: jax.Array
    scores: jax.Array
    capped: jax.Array
    biased: jax.Array
    probabilities: jax.Array


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    scale: float | jax.Array,
    bias: jax.Array | None = None,
    allowed: Callable[[Block], jax.Array | None] = lambda queries: None,
    sink: jax.Array | None = None,
    softcap: float = 0.0,
    softmax_dtype: dtypes.DType | None = None,
    times: Callable[..., jax.Array] | None = None,
) -> Attended:
    """Several query heads may share a key head. A row with no key allowed gives zeros.

    `bias` broadcasts to (batch, query heads, queries, keys). So does the mask that `allowed` makes
    for a block of queries. `sink` is one more score for each head, which has no value.
    `times(left, keys or values, turned=)` takes the place of the two products.
    """
    batch, heads, queries, features = query.shape
    shared, keys = key.shape[1:3]
    if heads % shared:
        raise ValueError(f"{heads} query heads cannot share {shared} key heads evenly")
    wide = dtypes.accumulator(query.dtype)

    def attend(block: Block) -> Attended:
        rows, mask = heads // shared * block.size, allowed(block)
        grouped = block.of(query).astype(wide).reshape(batch, shared, rows, features) * scale
        scores = (times or _times)(grouped, key, turned=True).reshape(
            batch, heads, block.size, keys
        )
        capped = jnp.tanh(scores / softcap) * softcap if softcap else scores
        biased = capped if bias is None else capped + block.of(bias).astype(wide)
        if mask is not None:
            biased = jnp.where(mask, biased, -jnp.inf)
        weights = _softmax(biased.astype(dtypes.accumulator(softmax_dtype or wide))).astype(wide)
        if bias is None and mask is None and softmax_dtype is None and keys != 0:
            flat = capped.reshape(batch, shared, rows, keys)
            output = softmax_times(flat, value.astype(wide), block)
        else:
            flat = weights.reshape(batch, shared, rows, keys)
            output = (times or _times)(flat, value, turned=False)
        output = output.reshape(batch, heads, block.size, value.shape[-1])
        if sink is not None:
            # With minus infinity, a row with no key allowed would make the gradients NaN.
            total = jax.nn.logsumexp(jnp.maximum(biased, jnp.finfo(wide).min), -1, keepdims=True)
            share = jax.nn.sigmoid(total - sink.reshape(-1, 1, 1))
            output, weights = output * share, weights * share
        steps = (output, scores, capped, biased, weights)
        return Attended(*(step.astype(query.dtype) for step in steps))

    whole = attend(Block(None, queries))

    def output(block: Block) -> jax.Array:
        return (whole if block.start is None else attend(block)).output

    return whole._replace(output=by_queries(output, whole.scores.shape))


def _times(left: jax.Array, rows: jax.Array, *, turned: bool) -> jax.Array:
    rows = rows.astype(left.dtype)
    return jnp.einsum("bhqf,bhkf->bhqk", left, rows) if turned else left @ rows


def by_queries(attend: Callable[[Block], jax.Array], scores: tuple[int, ...]) -> jax.Array:
    """Attention whose scores have this shape, in blocks of queries if the scores are many."""
    *others, queries, keys = scores
    size = block_size(queries, known_product([*others, keys]), least=_FEWEST_QUERIES)
    return by_blocks(attend, queries, size, axis=-2)


def softmax_times(scores: jax.Array, value: jax.Array, queries: Block) -> jax.Array:
    """`softmax(scores) @ value`, in a form that XLA runs on CPU without storing the scores."""
    keys = scores.shape[-1]
    if queries.start is not None:  # for a block of long attention, storing them is much faster
        weights = jax.lax.optimization_barrier(jax.nn.softmax(jax.lax.optimization_barrier(scores)))
        return batched(weights, value)
    if not isinstance(keys, int) or keys < _MANY_KEYS:
        return batched(jax.nn.softmax(scores), value)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return batched(weights, value) / weights.sum(axis=-1, keepdims=True)


def batched(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. `jnp.matmul` reshapes a batch of one away, which splits XLA's fused kernel."""
    if a.ndim < 2 or b.ndim < 2 or a.shape[:-2] != b.shape[:-2]:
        return matmul(a, b)
    batch, wide = tuple(range(a.ndim - 2)), dtypes.accumulator(a.dtype)
    axes = ((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)
    return jax.lax.dot_general(a, b, axes, preferred_element_type=wide).astype(a.dtype)


def _softmax(scores: jax.Array) -> jax.Array:
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(axis=-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """(batch, positions, heads * features) as (batch, heads, positions, features)."""
    batch, positions, width = x.shape
    return x.reshape(batch, positions, heads, width // heads).swapaxes(1, 2)


def merge_heads(x: jax.Array) -> jax.Array:
    batch, heads, positions, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, positions, heads * features)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, *, interleaved: bool) -> jax.Array:
    """Turn pairs of features by the angles whose cosines and sines are given.

    `x` is (..., features), and `cos` and `sin` broadcast to (..., pairs). Features past the
    first `2 * pairs` stay as they are. A pair is two neighbours if `interleaved`, and otherwise
    one feature from each half.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"{pairs} angles need {2 * pairs} features, but a head has {x.shape[-1]}")
    head, rest = widened(x[..., : 2 * pairs]), x[..., 2 * pairs :]
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else jnp.split(head, 2, axis=-1)
    turned = [a * cos - b * sin, a * sin + b * cos]
    joined = (
        jnp.stack(turned, -1).reshape(head.shape) if interleaved else jnp.concat(turned, axis=-1)
    )
    joined = joined.astype(x.dtype)
    return joined if rest.shape[-1] == 0 else jnp.concatenate([joined, rest], -1)
