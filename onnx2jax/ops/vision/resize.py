"""Resize and Upsample, one axis at a time, from tables that are worked out while tracing."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.blending import blended, sum_type
from onnx2jax.lowering import Context, Same, Tensor, dims, lowering, normalize_axis
from onnx2jax.lowering.registry import padding_rule
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.ops.vision.resampling import Axis, Method
from onnx2jax.ops.vision.traced_resampling import TracedAxis
from onnx2jax.padding.call import Call, no_rule, require_to_read
from onnx2jax.padding.values import Padded
from onnx2jax.sizes import symbolic
from onnx2jax.sizes.expressions import (
    Dim,
    NoRule,
    Size,
    agree,
    apply,
    capacity,
    floor,
    is_proved,
    larger,
    require,
    simplified,
    smaller,
    traced,
)

_FINEST_SCALE = 256  # for a denominator up to this, the product is exact in float32
_MOST_TAPS = 64


@lowering("Resize", since=11, raw=("x",), static=("roi", "scales", "sizes"), keeps="rank")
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
    require_one_of("mode", mode, ("nearest", "linear", "cubic"))
    rounding = nearest_mode if ctx.node.opset >= 11 else None
    method = Method(
        mode, coordinate_transformation_mode, rounding, cubic_coeff_a, antialias, exclude_outside
    )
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
            if antialias and not symbolic.is_at_least(plan.resized, plan.size):
                raise symbolic.NeedsFixedSize(
                    "its filter widens as it shrinks", plan.size, plan.resized
                )
            places = TracedAxis.of(plan, coordinate_transformation_mode)
            if mode == "nearest":
                y = jnp.take(y, places.nearest(method.rounding(plan.scale)), axis, mode="clip")
            else:
                tables = places.weighted(method.cubic_a, bool(exclude_outside))
                y = blended(y, axis, *tables, skips_zeros=bool(antialias))
            continue
        coordinates = plan.coordinates(coordinate_transformation_mode)
        if mode == "nearest":
            y = jnp.take(y, method.nearest(plan, coordinates), axis, mode="clip")
        else:
            y = blended(y, axis, *method.weighted(plan, coordinates), skips_zeros=bool(antialias))
        if crops:
            beyond = (coordinates < 0) | (coordinates > plan.size - 1)
            outside = outside | _along(beyond, axis, y.ndim)
    if outside.any():
        y = jnp.where(outside, np.array(extrapolation_value).astype(y.dtype), y)
    if dtypes.is_integer(dtype) and y.dtype != dtype:
        y = jnp.rint(y)  # the cast then saturates
    return layout.wrap(y.astype(dtype))


@lowering("Resize", since=10, raw=("x",), static=("scales",), keeps="rank")
@lowering("Upsample", since=9, raw=("x",), static=("scales",), keeps="rank")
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


@lowering("Upsample", since=7, raw=("x",), keeps="rank")
def upsample_7(
    ctx: Context, x: Tensor, *, scales: Sequence[float], mode: str = "nearest"
) -> Tensor:
    return resize_10(ctx, x, np.array(scales, np.float32), mode=mode)


@lowering("Upsample", raw=("x",), keeps="rank")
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
                raise symbolic.NeedsFixedSize("it keeps the aspect ratio", *lengths, *resized)
            factors = [pick(factors)] * len(lengths)
            resized = [math.floor(factors[0] * length + 0.5) for length in lengths]
    bounds = bounds or [0] * len(lengths) + [1] * len(lengths)
    crops = zip(bounds[: len(lengths)], bounds[len(lengths) :], strict=True)
    return [Axis(*fields) for fields in zip(lengths, resized, factors, crops, strict=True)]


def _scaled(length: Dim, factor: float) -> Dim:
    if factor % 1 == 0:
        return length * int(factor)
    if jax.export.is_symbolic_dim(length):
        numerator, denominator = factor.as_integer_ratio()
        if denominator > _FINEST_SCALE:
            raise symbolic.NeedsFixedSize(
                f"its size depends on how a product with {factor} rounds", length
            )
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


def _repeat(x: jax.Array, axis: int, times: int) -> jax.Array:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, size, times, *after))
    return spread.reshape(*before, size * times, *after)


def _along(values: Same, axis: int, rank: int) -> Same:
    return values.reshape(values.size, *(1,) * (rank - axis - 1))


@padding_rule("Resize", "Upsample")
def padded_resize(call: Call) -> Any:
    x, method = call.lifted(call["x"]), _method(call)
    dtype, axes = x.dtype, call.axes("axes", x.ndim) or range(x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    for axis, (resized, scale) in zip(axes, _true_plan(call, lengths), strict=True):
        if agree(scale, 1):
            continue
        if method.repeats(scale):
            x = x.along(axis, resized, partial(_repeat, times=int(scale)))
        else:
            x = _resampled(call, method, x, axis, resized, scale)
    y = jnp.rint(x.stored) if dtypes.is_integer(dtype) and x.dtype != dtype else x.stored
    return x.with_stored(y.astype(dtype))


def _true_plan(call: Call, lengths: list[Dim]) -> list[tuple[Dim, Dim]]:
    """For each axis, its new length and its scale."""
    scales, sizes = call.dims("scales"), call.dims("sizes")
    if call["height_scale"] is not None:
        scales = [1, 1, call["height_scale"], call["width_scale"]]
    require(bool(scales) != bool(sizes))
    if sizes:
        scales = [_true_ratio(new, old) for new, old in zip(sizes, lengths, strict=True)]
    for scale, size in zip(scales, sizes or [1] * len(scales), strict=True):
        require_to_read(scale > 0, size)
    if not sizes:
        pairs = zip(lengths, scales, strict=True)
        sizes = [old if agree(scale, 1) else _scaled_size(old, scale) for old, scale in pairs]
    elif (policy := call["keep_aspect_ratio_policy"]) != "stretch":
        scale = reduce({"not_larger": smaller, "not_smaller": larger}[policy], scales)
        return [(floor(scale * old + 0.5), scale) for old in lengths]
    return list(zip(sizes, scales, strict=True))


def _true_ratio(new: Dim, old: Dim) -> Dim:
    if agree(new, old):
        return 1
    require(old > 0)
    return apply(operator.truediv, new, old)


def _method(call: Call) -> Method:
    given = dict(call.node.attributes)
    if call.node.lowering.since < 11 or call.node.is_op("Upsample"):
        given = {"mode": call["mode"].removeprefix("bi"), "nearest_mode": None}
        given["coordinate_transformation_mode"] = "asymmetric"
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise no_rule(call, "while it crops")
    method = Method(**{name: given[name] for name in given.keys() & Method.__annotations__})
    require(method.mode in ("nearest", "linear", "cubic"))
    return method


def _scaled_size(size: Dim, scale: Dim) -> Dim:
    is_whole = is_proved(size) and not isinstance(scale, Size) and scale % 1 == 0
    return size * int(scale) if is_whole else apply(_scaled_number, size, scale)


def _scaled_number(size: Any, factor: Any) -> Any:
    """In float32 unless the factor is whole, as in the lowering."""
    xp: Any = jnp if isinstance(size, jax.Array) or isinstance(factor, jax.Array) else np
    scaled = xp.where(factor % 1, xp.floor(xp.float32(size) * xp.float32(factor)), size * factor)
    return scaled.astype(int) if scaled.ndim or xp is jnp else int(scaled)


def _resampled(call: Call, method: Method, x: Padded, axis: int, resized: Dim, scale: Dim) -> Any:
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
