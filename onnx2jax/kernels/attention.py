"""Scaled dot-product attention over (batch, heads, positions, features)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from onnx2jax import dtypes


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
    scale: float,
    bias: jax.Array | None = None,
    allowed: jax.Array | None = None,
    softcap: float = 0.0,
    softmax_dtype: dtypes.DType | None = None,
) -> Attended:
    """Several query heads may share a key head. A row with no key allowed gives zeros.

    `bias` and `allowed` broadcast to (batch, query heads, queries, keys).
    """
    batch, heads, queries, features = query.shape
    shared, keys = key.shape[1:3]
    if heads % shared:
        raise ValueError(f"{heads} query heads cannot share {shared} key heads evenly")
    wide = dtypes.accumulator(query.dtype)
    rows = heads // shared * queries
    grouped = query.astype(wide).reshape(batch, shared, rows, features) * scale
    scores = jnp.einsum("bhqf,bhkf->bhqk", grouped, key.astype(wide))
    scores = scores.reshape(batch, heads, queries, keys)
    capped = jnp.tanh(scores / softcap) * softcap if softcap else scores
    biased = capped if bias is None else capped + bias.astype(wide)
    if allowed is not None:
        biased = jnp.where(allowed, biased, -jnp.inf)
    exact = biased.astype(dtypes.accumulator(softmax_dtype or wide))
    peak = _peak(exact)
    weights = jnp.exp(exact - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(axis=-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    output = weights.astype(wide).reshape(batch, shared, rows, keys) @ value.astype(wide)
    output = output.reshape(batch, heads, queries, value.shape[-1]) / total
    steps = (output, scores, capped, biased, weights / total)
    return Attended(*(step.astype(query.dtype) for step in steps))


def softmax_times(scores: jax.Array, value: jax.Array, *, clear_nan: bool) -> jax.Array:
    """`softmax(scores) @ value`. Dividing the product saves a pass over the scores."""
    weights = jnp.exp(scores - _peak(scores))
    total = weights.sum(axis=-1, keepdims=True)
    output = weights @ value / total
    return jnp.where(jnp.isnan(total), 0, output) if clear_nan else output


def library_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """JAX's own attention, for a query that is already scaled."""
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    if bias is not None:
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
    return jax.nn.dot_product_attention(q, k, v, bias, scale=1.0).swapaxes(1, 2)


def _peak(scores: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """(batch, positions, heads * features) as (batch, heads, positions, features)."""
    batch, positions, width = x.shape
    return x.reshape(batch, positions, heads, width // heads).swapaxes(1, 2)


def merge_heads(x: jax.Array) -> jax.Array:
    batch, heads, positions, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, positions, heads * features)
