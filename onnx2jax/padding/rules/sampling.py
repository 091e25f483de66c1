"""Resizing and sampling images. The host works out a resize's tables for each call's sizes."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.ops.vision import resampling
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.sizes import Dim, NoRule, Size, agree, apply, capacity, require, same
from onnx2jax.padding.values import Padded, replaced, varying_sizes


@dataclass(frozen=True)
class _Method:
    """The attributes of a Resize."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str | None = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0

    def table(self, part: int, size: int, resized: int, scale: float) -> NDArray:
        """The indices that each output reads, or else their weights, as (taps, outputs)."""
        axis = resampling.Axis(size, resized, scale)
        places = axis.coordinates(
            "asymmetric" if scale == 1 else self.coordinate_transformation_mode
        )
        if self.mode == "nearest":
            rounding = self.nearest_mode or ("ceil" if scale < 1 else "floor")
            return resampling.nearest(axis, places, rounding)[None]
        return resampling.weighted(
            axis,
            places,
            cubic_a=self.cubic_coeff_a if self.mode == "cubic" else None,
            antialias=bool(self.antialias),
            exclude_outside=bool(self.exclude_outside),
        )[part]

    def repeats(self, scale: Dim) -> bool:
        """Whether each input is simply repeated, whatever the size."""
        if isinstance(scale, Size) or scale % 1 or self.mode != "nearest":
            return False
        if self.coordinate_transformation_mode == "align_corners":
            return False
        places = np.arange(3 * int(scale))
        return bool((self.table(0, 3, places.size, scale) == places // scale).all())


@rule("Resize", "Upsample")
def resize(call: Call) -> Any:
    x, method = call.lifted(call["x"]), _method(call)
    dtype, axes = x.dtype, call.axes("axes", x.ndim) or range(x.ndim)
    scales, sizes = call.dims("scales"), call.dims("sizes")
    require(bool(scales) != bool(sizes))
    for axis, given in zip(axes, scales or sizes, strict=True):
        size = x.shape[axis]
        if agree(given, size if sizes else 1):
            continue
        require(size > 0)
        require(given > 0)
        scale = apply(operator.truediv, given, size) if sizes else given
        resized = given if sizes else apply(_scaled, size, scale)
        if method.repeats(scale):
            x = x.along(axis, resized, partial(_repeated, int(scale)))
        else:
            x = _resampled(call, method, x, axis, resized, scale)
    y = jnp.rint(x.stored) if dtypes.is_integer(dtype) and x.dtype != dtype else x.stored
    return x.with_stored(y.astype(dtype))


def _method(call: Call) -> _Method:
    given = dict(call.node.attributes)
    if call.node.lowering.since < 11 or call.node.is_op("Upsample"):
        given = {"mode": call["mode"].removeprefix("bi"), "nearest_mode": None}
        given["coordinate_transformation_mode"] = "asymmetric"
    crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule("has no rule for padding in this mode", varying_sizes(call.inputs))
    method = _Method(**{name: given[name] for name in given.keys() & _Method.__annotations__})
    require(method.mode in ("nearest", "linear", "cubic"))
    return method


def _scaled(size: Any, factor: Any) -> Any:
    """In float32 unless the factor is whole, as in the lowering."""
    scaled = np.where(factor % 1, np.floor(np.float32(size) * np.float32(factor)), size * factor)
    return scaled.astype(np.int64) if scaled.ndim else int(scaled)


def _repeated(times: int, x: jax.Array, axis: int) -> jax.Array:
    return jnp.repeat(x, times, axis)


def _resampled(call: Call, method: _Method, x: Padded, axis: int, resized: Dim, scale: Dim) -> Any:
    sizes = x.shape[axis], resized, scale
    if method.antialias and isinstance(scale, Size):  # the number of taps would vary
        raise NoRule("has no rule for antialiasing by a scale that varies", sizes)
    require(resized > 0)
    varies = any(isinstance(size, Size) for size in sizes)
    taps = len(method.table(0, 2, 2, 1 if isinstance(scale, Size) else scale))

    def table(part: int, dtype: Any) -> Any:
        if not varies:
            return method.table(part, *sizes).astype(dtype)
        shape = taps, capacity(resized)
        return call.ledger.table(partial(method.table, part), sizes, shape, np.dtype(dtype))

    def blended(stored: jax.Array, at: int) -> Any:
        parts = [jnp.take(stored, index, at, mode="clip") for index in table(0, np.int32)]
        if method.mode == "nearest":
            return parts[0]
        exact = dtypes.canonical(np.float32 if x.dtype.itemsize < 4 else np.float64)
        wide = dtypes.accumulator(x.dtype) if dtypes.is_float(x.dtype) else exact
        weights = table(1, wide).reshape(taps, -1, *[1] * (x.ndim - at - 1))
        return sum(part.astype(wide) * weight for part, weight in zip(parts, weights, strict=True))

    return x.along(axis, resized, blended)


@rule("GridSample")
def grid_sample(call: Call) -> Any:
    x, grid = call.lifted(call["x"]), fixed_along(call.lifted(call["grid"]), [-1])
    x, batch = fixed_along(x, range(2, x.ndim)), same(x.shape[0], grid.shape[0])
    x, grid = (Padded.of(y.data, replaced(y.shape, 0, batch)) for y in (x, grid))
    return carried(call.run(x=x, grid=grid.masked(0)), (*x.shape[:2], *grid.shape[1:-1]))


@rule("RoiAlign")
def roi_align(call: Call) -> Any:
    x = fixed_along(call.lifted(call["x"]), [0, 2, 3])
    rois, images = call.lifted(call["rois"]), call.lifted(call["batch_indices"])
    count = same(rois.shape[0], images.shape[0])
    # A region's size decides how many samples it takes, so a padded one must be small.
    rois = Padded.of(rois.data, (count, same(rois.shape[1], 4))).masked(0)
    images = Padded.of(images.data, [count]).masked(0)
    return carried(call.run(x=x, rois=rois, batch_indices=images), (count, x.shape[1]))
