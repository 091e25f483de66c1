"""Resizing images. The host works out the tables for each call's sizes."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.blending import blended, sum_type
from onnx2jax.ops.vision import resampling
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.common import no_rule, require_to_read
from onnx2jax.padding.values import Padded
from onnx2jax.sizes.expressions import (
    Dim,
    NoRule,
    Size,
    agree,
    apply,
    capacity,
    ceiling,
    floor,
    is_proved,
    larger,
    require,
    simplified,
    smaller,
    traced,
)

_MOST_TAPS = 64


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
        if resized == 0:
            return np.zeros((0, 0))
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


@rule("Resize", "Upsample")
def resize(call: Call) -> Any:
    x, method = call.lifted(call["x"]), _method(call)
    dtype, axes = x.dtype, call.axes("axes", x.ndim) or range(x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    for axis, (resized, scale) in zip(axes, _plan(call, lengths), strict=True):
        if agree(scale, 1):
            continue
        if method.repeats(scale):
            x = x.along(axis, resized, partial(_repeated, int(scale)))
        else:
            x = _resampled(call, method, x, axis, resized, scale)
    y = jnp.rint(x.stored) if dtypes.is_integer(dtype) and x.dtype != dtype else x.stored
    return x.with_stored(y.astype(dtype))


def _plan(call: Call, lengths: list[Dim]) -> list[tuple[Dim, Dim]]:
    """For each axis, its new length and its scale."""
    scales, sizes = call.dims("scales"), call.dims("sizes")
    if call["height_scale"] is not None:
        scales = [1, 1, call["height_scale"], call["width_scale"]]
    require(bool(scales) != bool(sizes))
    if sizes:
        scales = [_ratio(new, old) for new, old in zip(sizes, lengths, strict=True)]
    for scale, size in zip(scales, sizes or [1] * len(scales), strict=True):
        require_to_read(scale > 0, size)
    if not sizes:
        pairs = zip(lengths, scales, strict=True)
        sizes = [old if agree(scale, 1) else _scaled_size(old, scale) for old, scale in pairs]
    elif (policy := call["keep_aspect_ratio_policy"]) != "stretch":
        scale = reduce({"not_larger": smaller, "not_smaller": larger}[policy], scales)
        return [(floor(scale * old + 0.5), scale) for old in lengths]
    return list(zip(sizes, scales, strict=True))


def _ratio(new: Dim, old: Dim) -> Dim:
    if agree(new, old):
        return 1
    require(old > 0)
    return apply(operator.truediv, new, old)


def _method(call: Call) -> _Method:
    given = dict(call.node.attributes)
    if call.node.lowering.since < 11 or call.node.is_op("Upsample"):
        given = {"mode": call["mode"].removeprefix("bi"), "nearest_mode": None}
        given["coordinate_transformation_mode"] = "asymmetric"
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise no_rule(call, "while it crops")
    method = _Method(**{name: given[name] for name in given.keys() & _Method.__annotations__})
    require(method.mode in ("nearest", "linear", "cubic"))
    return method


def _scaled_size(size: Dim, scale: Dim) -> Dim:
    is_whole = is_proved(size) and not isinstance(scale, Size) and scale % 1 == 0
    return size * int(scale) if is_whole else apply(_scaled, size, scale)


def _scaled(size: Any, factor: Any) -> Any:
    """In float32 unless the factor is whole, as in the lowering."""
    xp: Any = jnp if isinstance(size, jax.Array) or isinstance(factor, jax.Array) else np
    scaled = xp.where(factor % 1, xp.floor(xp.float32(size) * xp.float32(factor)), size * factor)
    return scaled.astype(int) if scaled.ndim or xp is jnp else int(scaled)


def _repeated(times: int, x: jax.Array, axis: int) -> jax.Array:
    return jnp.repeat(x, times, axis)


def _resampled(call: Call, method: _Method, x: Padded, axis: int, resized: Dim, scale: Dim) -> Any:
    sizes = x.shape[axis], resized, scale
    require_to_read(x.shape[axis] > 0, resized)
    varies = any(isinstance(size, Size) for size in sizes)
    taps = simplified(method.taps(scale))
    if isinstance(taps, Size) and capacity(taps) > _MOST_TAPS:
        raise NoRule("has no rule for antialiasing by a scale that varies so widely", sizes)

    def table(part: int, dtype: Any) -> Any:
        if not varies:
            return method.table(part, *sizes).astype(dtype)
        shape = capacity(taps), capacity(resized)
        return call.env.table(partial(method.table, part), sizes, shape, np.dtype(dtype))

    def resampled(stored: jax.Array, at: int) -> Any:
        indices = table(0, np.int32)
        if method.mode == "nearest":
            return jnp.take(stored, indices[0], at, mode="clip")
        weights = table(1, sum_type(x.dtype))
        used = traced(taps) if isinstance(taps, Size) else None
        y = blended(stored, at, indices, weights, skips_zeros=bool(method.antialias), taps=used)
        # For integers, a choice could round a tie the other way.
        if not (isinstance(scale, Size) and dtypes.is_float(call["x"].dtype)):
            return y
        # A weight of zero would not hide a NaN or an infinity that the exact program never reads.
        unchanged = jnp.take(stored, np.arange(capacity(resized)), at, mode="clip")
        return jnp.where(traced(scale == 1), unchanged.astype(y.dtype), y)

    y = x.along(axis, resized, resampled)
    with call.env.repeating(lambda: taps):
        call.env.note_tensor(y.shape)
    return y
