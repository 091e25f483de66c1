"""Matrix products."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, with half-precision products summed in float32."""
    return jnp.matmul(a, b, preferred_element_type=dtypes.accumulator(a.dtype)).astype(a.dtype)
