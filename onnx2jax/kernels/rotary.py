"""Rotary position embeddings."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels.normalization import widened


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
