"""Resize and Upsample, one axis at a time, from tables that are worked out while tracing."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.blending import blended
from onnx2jax.lowering import Context, Same, Tensor, dims, lowering, normalize_axis
from onnx2jax.ops.attributes import choose, require
from onnx2jax.ops.vision import resampling
from onnx2jax.ops.vision.resampling import Axis
from onnx2jax.ops.vision.traced_resampling import TracedAxis
from onnx2jax.sizes.symbolic.sizes import NeedsFixedSize, Size, is_at_least

_FINEST_SCALE = 256  # for a denominator up to this, the product is exact in float32


@lowering("Resize", since=11, raw=("x",), static=("roi", "scales", "sizes"))
def resize(
    ctx: Context,
    x: Tensor,
    roi: NDArray | None = None,
    scales: NDArray | None = None,
    sizes: NDArray | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require("mode", mode, ("nearest", "linear", "cubic"))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in chosen]
    plans = _plan(lengths, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    layout, [stored] = ctx.stored(x)
    y = ctx.array(stored)
    dtype, outside = y.dtype, np.zeros((), bool)
    for axis, plan in zip(map(layout.axis, chosen), plans, strict=True):
        if plan.scale == 1 and plan.crop == (0, 1):
            continue
        if mode == "nearest" and _repeats(plan, coordinate_transformation_mode, nearest_mode):
            y = _repeat(y, axis, int(plan.scale))
            continue
        if plan.is_symbolic:
            if antialias and not is_at_least(plan.resized, plan.size):
                raise NeedsFixedSize("its filter widens as it shrinks", plan.size, plan.resized)
            traced = TracedAxis.of(plan, coordinate_transformation_mode)
            if mode == "nearest":
                rounding = _legacy_rounding(plan) if ctx.node.opset < 11 else nearest_mode
                y = jnp.take(y, traced.nearest(rounding), axis, mode="clip")
            else:
                cubic_a = cubic_coeff_a if mode == "cubic" else None
                tables = traced.weighted(cubic_a, bool(exclude_outside))
                y = blended(y, axis, *tables, skips_zeros=bool(antialias))
            continue
        coordinates = plan.coordinates(coordinate_transformation_mode)
        if mode == "nearest":
            rounding = _legacy_rounding(plan) if ctx.node.opset < 11 else nearest_mode
            y = jnp.take(y, resampling.nearest(plan, coordinates, rounding), axis, mode="clip")
        else:
            indices, weights = resampling.weighted(
                plan,
                coordinates,
                cubic_a=cubic_coeff_a if mode == "cubic" else None,
                antialias=bool(antialias),
                exclude_outside=bool(exclude_outside),
            )
            y = blended(y, axis, indices, weights, skips_zeros=bool(antialias))
        if crops:
            beyond = (coordinates < 0) | (coordinates > plan.size - 1)
            outside = outside | _along(beyond, axis, y.ndim)
    if outside.any():
        y = jnp.where(outside, np.array(extrapolation_value).astype(y.dtype), y)
    if dtypes.is_integer(dtype) and y.dtype != dtype:
        y = jnp.rint(y)  # the cast then saturates
    return layout.wrap(y.astype(dtype))


@lowering("Resize", since=10, raw=("x",), static=("scales",))
@lowering("Upsample", since=9, raw=("x",), static=("scales",))
def resize_10(ctx: Context, x: Tensor, scales: NDArray, *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return resize(
        ctx,
        x,
        scales=scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@lowering("Upsample", since=7, raw=("x",))
def upsample_7(
    ctx: Context, x: Tensor, *, scales: Sequence[float], mode: str = "nearest"
) -> Tensor:
    return resize_10(ctx, x, np.array(scales, np.float32), mode=mode)


@lowering("Upsample", raw=("x",))
def upsample_1(
    ctx: Context, x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample_7(ctx, x, scales=(1, 1, height_scale, width_scale), mode=mode)


def _plan(
    lengths: list[int],
    roi: NDArray | None,
    scales: NDArray | None,
    sizes: NDArray | None,
    policy: str,
) -> list[Axis]:
    # Opset 11 passes empty tensors for the inputs that it does not use.
    bounds, factors, resized = (
        [] if given is None else dims(given) for given in (roi, scales, sizes)
    )
    if bool(factors) == bool(resized) or len(factors or resized) != len(lengths):
        raise ValueError(f"it needs either scales or sizes, with {len(lengths)} entries")
    if factors:
        if min(factors) <= 0:
            raise ValueError(f"scales must be positive, but they are {factors}")
        resized = [_scaled(length, factor) for length, factor in zip(lengths, factors, strict=True)]
    else:
        factors = [_ratio(new, old) for new, old in zip(resized, lengths, strict=True)]
        policies = {"stretch": None, "not_larger": min, "not_smaller": max}
        if pick := choose("keep_aspect_ratio_policy", policy, policies):
            if any(map(jax.export.is_symbolic_dim, (*lengths, *resized))):
                raise NeedsFixedSize("it keeps the aspect ratio", *lengths, *resized)
            factors = [pick(factors)] * len(lengths)
            resized = [math.floor(factors[0] * length + 0.5) for length in lengths]
    bounds = bounds or [0] * len(lengths) + [1] * len(lengths)
    crops = zip(bounds[: len(lengths)], bounds[len(lengths) :], strict=True)
    return [Axis(*fields) for fields in zip(lengths, resized, factors, crops, strict=True)]


def _scaled(length: Size, factor: float) -> Size:
    if factor % 1 == 0:
        return length * int(factor)
    if jax.export.is_symbolic_dim(length):
        numerator, denominator = factor.as_integer_ratio()
        if denominator > _FINEST_SCALE:
            raise NeedsFixedSize(f"its size depends on how a product with {factor} rounds", length)
        return length * numerator // denominator
    # In float32, as onnxruntime and ONNX's shape inference do, so that 10 * 0.7 is 7 and not 6.
    return math.floor(np.float32(length) * np.float32(factor))


def _ratio(new: int, old: int) -> float:
    if new == old:
        return 1
    if any(map(jax.export.is_symbolic_dim, (new, old))):
        return times if isinstance(times := new // old, int) and times * old == new else math.nan
    return new // old if new % old == 0 else new / old


def _repeats(plan: Axis, coordinate_mode: str, rounding: str) -> bool:
    """Whether each input is simply repeated, which needs no table and so no concrete size."""
    if plan.scale % 1 or plan.scale < 1:
        return False
    if coordinate_mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        return rounding in ("round_prefer_floor", "round_prefer_ceil")
    return coordinate_mode in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _legacy_rounding(plan: Axis) -> str:
    """Opset 10 leaves the rounding open. This is onnxruntime's."""
    return "ceil" if plan.scale < 1 else "floor"


def _repeat(x: jax.Array, axis: int, times: int) -> jax.Array:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, size, times, *after))
    return spread.reshape(*before, size * times, *after)


def _along(values: Same, axis: int, rank: int) -> Same:
    return values.reshape(values.size, *(1,) * (rank - axis - 1))
