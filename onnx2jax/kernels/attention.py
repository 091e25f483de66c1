"""Scaled dot-product attention over (batch, heads, positions, features)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels.matmul import matmul

# From here on it is faster to divide the product by the softmax's sum than each weight.
_MANY_KEYS = 192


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
    probabilities = _softmax(biased.astype(dtypes.accumulator(softmax_dtype or wide))).astype(wide)
    if bias is None and allowed is None and softmax_dtype is None and keys != 0:
        output = softmax_times(capped.reshape(batch, shared, rows, keys), value.astype(wide))
    else:
        output = probabilities.reshape(batch, shared, rows, keys) @ value.astype(wide)
    output = output.reshape(batch, heads, queries, value.shape[-1])
    steps = (output, scores, capped, biased, probabilities)
    return Attended(*(step.astype(query.dtype) for step in steps))


def softmax_times(scores: jax.Array, value: jax.Array) -> jax.Array:
    """`softmax(scores) @ value`, in a form that XLA runs on CPU without storing the scores."""
    keys = scores.shape[-1]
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


def library_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """JAX's own attention, for a query that is already scaled."""
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    if bias is not None:
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
    return jax.nn.dot_product_attention(q, k, v, bias, scale=1.0).swapaxes(1, 2)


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
