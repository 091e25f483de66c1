"""A convolution's weights, with the BatchNormalization after it folded in."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels.normalization import inverse_root, widened
from onnx2jax.lowering import INTERNAL, lowering


@lowering("FoldedKernel", domain=INTERNAL)
def folded_kernel(
    kernel: jax.Array, scale: jax.Array, variance: jax.Array, *, epsilon: float
) -> jax.Array:
    gain = jnp.expand_dims(_gain(scale, variance, epsilon), range(1, kernel.ndim))
    return (kernel * gain).astype(kernel.dtype)


@lowering("FoldedBias", domain=INTERNAL)
def folded_bias(
    scale: jax.Array,
    variance: jax.Array,
    shift: jax.Array,
    mean: jax.Array,
    bias: jax.Array | None = None,
    *,
    epsilon: float,
) -> jax.Array:
    centred = -widened(mean) if bias is None else bias - widened(mean)
    return centred * _gain(scale, variance, epsilon) + shift


def _gain(scale: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return widened(scale) * inverse_root(widened(variance), epsilon)
