"""For one axis of a Resize: which inputs each output reads, and with what weights."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.sampling import cubic_far, cubic_near
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.sizes import symbolic
from onnx2jax.sizes.expressions import Dim, Size, apply, ceiling, smaller

_ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Axis:
    size: int
    resized: int
    #: NaN stands for `resized / size`, where that is symbolic.
    scale: float
    #: The part of the input to keep, as fractions of it.
    crop: tuple[float, float] = (0.0, 1.0)

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, (self.size, self.resized)))

    def coordinates(self, mode: str) -> NDArray:
        """Where each output lies in the input."""
        x = np.arange(self.resized, dtype=np.float64)
        exact = self.size * self.scale  # the output's length before it was rounded
        (start, end), last, single = self.crop, self.size - 1, self.resized == 1
        modes: dict[str, Callable[[], NDArray]] = {
            "half_pixel": lambda: (x + 0.5) / self.scale - 0.5,
            "half_pixel_symmetric": lambda: (
                self.size / 2 * (1 - self.resized / exact) + (x + 0.5) / self.scale - 0.5
            ),
            "pytorch_half_pixel": lambda: x if single else (x + 0.5) / self.scale - 0.5,
            "align_corners": lambda: x if single else x * last / (self.resized - 1),
            "asymmetric": lambda: x / self.scale,
            "tf_half_pixel_for_nn": lambda: (x + 0.5) / self.scale,
            "tf_crop_and_resize": lambda: (
                x + (start + end) / 2 * last
                if single
                else start * last + x * (end - start) * last / (self.resized - 1)
            ),
        }
        return np.asarray(choose("coordinate_transformation_mode", mode, modes)())


def _cubic(x: NDArray, a: float) -> NDArray:
    return np.where(x <= 1, cubic_near(x, a), np.where(x < 2, cubic_far(x, a), 0))


@dataclass(frozen=True, kw_only=True)
class Method:
    """The attributes of a Resize."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str | None = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    def __post_init__(self) -> None:
        require_one_of("mode", self.mode, ("nearest", "linear", "cubic"))

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    @property
    def cubic_a(self) -> float | None:
        return self.cubic_coeff_a if self.mode == "cubic" else None

    def rounding(self, scale: float) -> str:
        """Opset 10 leaves it open. That one is onnxruntime's."""
        default = "ceil" if scale < 1 else "floor"
        return default if self.nearest_mode is None else self.nearest_mode

    def nearest(self, axis: Axis, coordinates: NDArray) -> NDArray:
        # A scale such as 0.6 is not exact in float32, which must not tip a coordinate that was
        # meant to be whole, or a half, over to the neighbour.
        halves = np.round(coordinates * 2) / 2
        meant = np.where(abs(coordinates - halves) <= 1e-7 * (abs(halves) + 1), halves, coordinates)
        rounded = choose("nearest_mode", self.rounding(axis.scale), _ROUNDINGS)(meant)
        return np.asarray(np.clip(rounded, 0, axis.size - 1), np.int32)

    def weighted(self, axis: Axis, coordinates: NDArray) -> tuple[NDArray, NDArray]:
        """Indices and weights, both (taps, outputs)."""
        squeeze, a = min(axis.scale, 1.0) if self.antialias else 1.0, self.cubic_a
        reach = math.ceil((1 if a is None else 2) / squeeze)
        indices = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
        distance = abs(indices - coordinates) * squeeze
        weights = np.maximum(1 - distance, 0) if a is None else _cubic(distance, a)
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < axis.size))
        total = weights.sum(axis=0)
        weights = weights / np.where(total == 0, 1, total)
        return np.clip(indices, 0, axis.size - 1).astype(np.int32), weights

    def table(self, part: int, size: int, resized: int, scale: float) -> NDArray:
        """The indices that each output reads, or else their weights, as (taps, outputs)."""
        if resized == 0:
            return np.zeros((0, 0))
        axis = Axis(size, resized, scale)
        places = axis.coordinates(
            "asymmetric" if scale == 1 else self.coordinate_transformation_mode
        )
        if self.mode == "nearest":
            return self.nearest(axis, places)[None]
        return self.weighted(axis, places)[part]

    def taps(self, scale: Dim) -> Dim:
        """How many inputs each output reads."""
        if self.mode == "nearest":
            return 1
        reach = 2 if self.mode == "cubic" else 1
        if self.antialias:
            reach = ceiling(apply(operator.truediv, reach, smaller(scale, 1.0)))
        return 2 * reach

    def repeats(self, scale: Dim) -> bool:
        """Whether each input is simply repeated, which needs no table and so no concrete size."""
        if isinstance(scale, Size) or scale % 1 or self.mode != "nearest":
            return False
        if self.crops or self.coordinate_transformation_mode == "align_corners":
            return False
        places = np.arange(3 * int(scale))
        return bool((self.table(0, 3, places.size, scale) == places // scale).all())


@dataclass(frozen=True)
class TracedAxis:
    """An `Axis` of symbolic size. Output x lies at `whole + remainder / denominator`, exactly."""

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
