"""GELU and its approximations, with or without a bias."""

import jax

from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import lowering
from onnx2jax.ops.nn import activations


@lowering("Gelu", domain="com.microsoft", elementwise=True)
def gelu(x: jax.Array) -> jax.Array:
    return activations.gelu(x)


@lowering("BiasGelu", domain="com.microsoft", elementwise=True)
def bias_gelu(x: jax.Array, bias: jax.Array) -> jax.Array:
    return activations.gelu(widened(x) + bias).astype(x.dtype)


@lowering("FastGelu", domain="com.microsoft", elementwise=True)
def fast_gelu(x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    biased = x if bias is None else widened(x) + bias
    return activations.gelu(biased, approximate="tanh").astype(x.dtype)


@lowering("QuickGelu", domain="com.microsoft", elementwise=True)
def quick_gelu(x: jax.Array, *, alpha: float = 1.702) -> jax.Array:
    return activations.swish(x, alpha=alpha)
