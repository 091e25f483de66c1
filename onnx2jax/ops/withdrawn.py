"""Experimental operators that left the standard in opset 10, but that early exports carry."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from onnx2jax.lowering import lowering


@lowering("ImageScaler", padding=lambda call: call.run_unmasked([-3]))
def image_scaler(x: jax.Array, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> jax.Array:
    return x * scale + jnp.array(bias, x.dtype)[:, None, None]


@lowering("Scale", elementwise=True)
def scaled(x: jax.Array, *, scale: float = 1.0) -> jax.Array:
    return x * scale


@lowering("Crop")
def crop(x: jax.Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> jax.Array:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return jax.lax.slice(x, (0, 0, top, left), (*x.shape[:2], top + height, left + width))
