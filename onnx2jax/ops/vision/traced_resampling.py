"""`resampling` for symbolic sizes. Coordinates are exact fractions, worked out in the program."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.kernels.sampling import cubic_far, cubic_near
from onnx2jax.ops.attributes import choose
from onnx2jax.ops.vision.resampling import Axis
from onnx2jax.sizes import symbolic
from onnx2jax.sizes.expressions import Dim


@dataclass(frozen=True)
class TracedAxis:
    """Each output lies at `whole + remainder / denominator` in the input."""

    size: Dim
    whole: jax.Array
    remainder: jax.Array
    denominator: jax.Array

    @staticmethod
    def of(axis: Axis, mode: str) -> "TracedAxis":
        is_open = math.isnan(axis.scale)
        new, old = (axis.resized, axis.size) if is_open else float(axis.scale).as_integer_ratio()
        # Output x lies at (x * step + start) / denominator.
        centred = 2 * old, old - new, 2 * new
        modes = {
            "half_pixel": centred,
            "pytorch_half_pixel": centred,
            "half_pixel_symmetric": (
                2 * old,
                old + axis.size * new - axis.resized * old - new,
                2 * new,
            ),
            "align_corners": (axis.size - 1, 0, jax.core.max_dim(axis.resized - 1, 1)),
            "asymmetric": (old, 0, new),
        }
        if mode not in modes:
            raise symbolic.NeedsFixedSize(
                f"its mode {mode!r} needs fixed sizes", axis.size, axis.resized
            )
        step, start, denominator = (jnp.array(size, np.int32) for size in modes[mode])
        if mode == "pytorch_half_pixel":
            start = jnp.where(jnp.array(axis.resized) == 1, 0, start)
        x = jnp.arange(axis.resized, dtype=np.int32)
        # The product may wrap around, but its distance from a float estimate does not.
        estimate = (x * (step / denominator)).astype(np.int32)
        correction, remainder = jnp.divmod(x * step - estimate * denominator + start, denominator)
        return TracedAxis(axis.size, estimate + correction, remainder, denominator)

    def nearest(self, rounding: str) -> jax.Array:
        rounds_up = {
            "round_prefer_floor": 2 * self.remainder > self.denominator,
            "round_prefer_ceil": 2 * self.remainder >= self.denominator,
            "floor": jnp.zeros((), bool),
            "ceil": self.remainder > 0,
        }
        return jnp.clip(self.whole + choose("nearest_mode", rounding, rounds_up), 0, self.size - 1)

    def weighted(self, cubic_a: float | None, exclude_outside: bool) -> tuple[jax.Array, jax.Array]:
        """Indices and weights, both (taps, outputs). Without `cubic_a` the filter is linear."""
        offsets = np.array([0, 1] if cubic_a is None else [-1, 0, 1, 2], np.int32)[:, None]
        fraction = self.remainder.astype(dtypes.canonical(np.float64)) / self.denominator
        indices, distance = self.whole + offsets, abs(fraction - offsets)
        if cubic_a is None:
            weights = 1 - distance
        else:
            near, far = cubic_near(distance, cubic_a), cubic_far(distance, cubic_a)
            weights = jnp.where(distance <= 1, near, far)
        if exclude_outside:
            weights = weights * ((indices >= 0) & (indices < self.size))
        return jnp.clip(indices, 0, self.size - 1), weights / weights.sum(axis=0)
