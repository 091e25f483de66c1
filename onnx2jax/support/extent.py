"""The true sizes of a job whose arrays are padded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Extent(NamedTuple):
    """Sizes of leading axes, as numbers or traced scalars. Results beyond them may be anything."""

    inputs: tuple[Any, ...]
    results: tuple[Any, ...]

    def cleared(self, image: jax.Array) -> jax.Array:
        """The (N, ..., C) input, with zeros beyond its true spatial sizes."""
        for axis, size in enumerate(self.inputs[1:], 1):
            if not (isinstance(size, int) and size >= image.shape[axis]):
                places = lax.broadcasted_iota(np.int32, image.shape, axis)
                image = jnp.where(places < size, image, 0)
        return image
