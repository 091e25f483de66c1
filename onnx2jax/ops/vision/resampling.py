"""For one axis of a Resize: which inputs each output reads, and with what weights."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.sampling import cubic_far, cubic_near
from onnx2jax.ops.attributes import choose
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


@dataclass(frozen=True)
class Method:
    """The attributes of a Resize."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str | None = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    @property
    def cubic_a(self) -> float | None:
        return self.cubic_coeff_a if self.mode == "cubic" else None

    def rounding(self, scale: float) -> str:
        """Opset 10 leaves it open. That one is onnxruntime's."""
        return (
            ("ceil" if scale < 1 else "floor") if self.nearest_mode is None else self.nearest_mode
        )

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
        """Whether each input is simply repeated, whatever the size."""
        if isinstance(scale, Size) or scale % 1 or self.mode != "nearest":
            return False
        if self.coordinate_transformation_mode == "align_corners":
            return False
        places = np.arange(3 * int(scale))
        return bool((self.table(0, 3, places.size, scale) == places // scale).all())
