"""Normalisation layers. Statistics are computed in float32 or wider."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.ir import types
from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.kernels.normalization import (
    Normalization,
    as_statistic,
    inverse_rms,
    inverse_root,
    moments,
    root,
    standardize,
    stashed,
    widened,
)
from onnx2jax.kernels.pooling import moving_sum
from onnx2jax.kernels.subgradients import magnitude
from onnx2jax.kernels.table import NORMALIZATION
from onnx2jax.lowering import Context, Tensor, lowering, normalize_axis
from onnx2jax.lowering.registry import shape_rule
from onnx2jax.ops.attributes import require_one_of, with_attributes_of
from onnx2jax.ops.dispatch import run_job
from onnx2jax.ops.math.reductions import padded_along_axis, true_mean
from onnx2jax.padding import Call, Padded, padding_rule, require
from onnx2jax.padding.broadcasting import stretched
from onnx2jax.padding.values import broadcast, data_of, fixed_along, with_sizes


@lowering(
    "BatchNormalization",
    raw=("x",),
    untrained=("mean", "variance"),
    gradient="mixing",
    keeps="shape",
)
def batch_normalization(
    ctx: Context,
    x: Tensor,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not spatial:  # one set of statistics for each position, not just for each channel
        flat = (v.reshape(-1) for v in (scale, bias, mean, variance))
        rows = ctx.array(x).reshape(x.shape[0], scale.size)
        y, *statistics = batch_normalization(
            ctx, rows, *flat, epsilon=epsilon, momentum=momentum, is_test=is_test
        )
        return ctx.array(y).reshape(x.shape), *(
            ctx.array(v).reshape(mean.shape) for v in statistics
        )
    layout, [stored] = ctx.stored(x)
    stored = ctx.array(stored)
    channel = layout.axis(1)
    others = tuple(axis for axis in range(x.ndim) if axis != channel)
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    # Before opset 14, asking for the statistics was what meant training.
    training = training_mode or (ctx.node.opset < 14 and any(ctx.node.outputs[1:]) and not is_test)
    running: tuple[jax.Array, ...] = (mean, variance)
    if training:
        batch = [moment.reshape(-1) for moment in moments(stored, others)]
        blended = (
            old * momentum + new * (1 - momentum) for old, new in zip(running, batch, strict=True)
        )
        running = tuple(v.astype(mean.dtype) for v in (*blended, *batch))
        mean, variance = batch
    gain = widened(scale) * inverse_root(widened(variance), epsilon)
    y = (widened(stored) - mean.reshape(shape)) * gain.reshape(shape) + bias.reshape(shape)
    return layout.wrap(y.astype(stored.dtype)), *running


@padding_rule("BatchNormalization")
def padded_batch_normalization(call: Call) -> Any:
    if call["training_mode"] or any(call.node.outputs[1:]):
        raise call.no_rule("while it trains")
    return call.run_unmasked([1] if call["spatial"] else range(1, call["x"].ndim))


# onnxruntime's optimiser also writes it into older opsets.
@lowering("LayerNormalization", gradient="mixing")
def layer_normalization(
    ctx: Context,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    axes = _axes_from(axis, x)
    job = Normalization(stashed(x, stash_type), scale, bias, axes[0], epsilon, centres=True)
    y = run_job(ctx, NORMALIZATION, job).astype(x.dtype)
    mean, variance = moments(job.x, axes)
    inverse = inverse_root(variance, epsilon)
    return y, as_statistic(mean, stash_type), as_statistic(inverse, stash_type)


@lowering("SimplifiedLayerNormalization")  # onnxruntime's, in the default domain
def simplified_layer_normalization(
    ctx: Context,
    x: jax.Array,
    scale: jax.Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[jax.Array, jax.Array]:
    axes = _axes_from(axis, x)
    job = Normalization(stashed(x, stash_type), scale, None, axes[0], epsilon, centres=False)
    y = run_job(ctx, NORMALIZATION, job).astype(scale.dtype)
    return y, as_statistic(inverse_rms(job.x, axes, epsilon), stash_type)


@lowering("RMSNormalization", since=23, gradient="mixing")
@with_attributes_of(simplified_layer_normalization)
def rms_normalization(ctx: Context, x: jax.Array, scale: jax.Array, **attributes: Any) -> jax.Array:
    return simplified_layer_normalization(ctx, x, scale, **attributes)[0]


def _axes_from(axis: int, x: jax.Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


@padding_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def padded_layer_normalization(call: Call) -> Any:
    call = stretched(call)
    shape = broadcast(*(x.shape for x in call.inputs if x is not None))
    x, *factors = (call.padded(x) for x in call.inputs if x is not None)
    first = normalize_axis(call["axis"], x.ndim)
    if all(axis < first for axis in x.padded_axes):
        y, *statistics = call.run_on([*map(data_of, call.inputs)])
        return *with_sizes([y], shape), *with_sizes(statistics, x.shape[:first])
    x, is_layer = Padded(x.array, x.shape), call.node.is_op("LayerNormalization")
    wide = _stashed(call, x)
    mean, variance = _true_moments(wide, range(first, x.ndim), centred=is_layer)
    inverse = inverse_root(variance, call["epsilon"])
    y = (widened(wide.stored) - mean) * inverse * factors[0].array
    y = y + factors[1].array if factors[1:] else y
    given = [mean, inverse] if is_layer else [inverse]
    statistics = [as_statistic(z, call["stash_type"]) for z in given]
    y = y.astype(x.dtype if is_layer else factors[0].dtype)
    return Padded.of(y, shape), *with_sizes(statistics, x.shape[:first])


@shape_rule("LayerNormalization", "RMSNormalization")
def normalized_shape(x: Shaped) -> Any:
    return types.broadcast(*x.shapes)


@lowering("InstanceNormalization", raw=("x",), gradient="mixing", keeps="shape")
def instance_normalization(
    ctx: Context, x: Tensor, scale: jax.Array, bias: jax.Array, *, epsilon: float = 1e-5
) -> Tensor:
    layout, [stored] = ctx.stored(x)
    stored = ctx.array(stored)
    spatial = tuple(map(layout.axis, range(2, x.ndim)))
    scale, bias = (jnp.expand_dims(v, (0, *spatial)) for v in (scale, bias))
    return layout.wrap((standardize(stored, spatial, epsilon) * scale + bias).astype(stored.dtype))


@padding_rule("InstanceNormalization")
def padded_instance_normalization(call: Call) -> Any:
    x = fixed_along(call.padded(call["x"]), [1])
    mean, variance = _true_moments(x, range(2, x.ndim))
    y = (widened(x.stored) - mean) * inverse_root(variance, call["epsilon"])
    return x.with_stored(_scaled_by_channel(x, y, *scale_and_bias(call)).astype(x.dtype))


@lowering("GroupNormalization", since=18, raw=("x",), gradient="mixing", keeps="shape")
def group_normalization(
    ctx: Context,
    x: Tensor,
    scale: jax.Array,
    bias: jax.Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels cannot make {num_groups} equal groups")
    layout, [stored] = ctx.stored(x)
    stored = ctx.array(stored)
    at, width = layout.axis(1), x.shape[1] // num_groups
    grouped = stored.reshape(*stored.shape[:at], num_groups, width, *stored.shape[at + 1 :])
    # Before opset 21, there is one scale and one bias for each group, not for each channel.
    shape = (num_groups, width if ctx.node.opset >= 21 else -1, *(1,) * (x.ndim - at - 1))
    axes = tuple(i for i in range(1, grouped.ndim) if i != at)
    y = standardize(stashed(grouped, stash_type), axes, epsilon)
    y = y * scale.reshape(shape) + bias.reshape(shape)
    return layout.wrap(y.reshape(stored.shape).astype(stored.dtype))


@padding_rule("GroupNormalization")
def padded_group_normalization(call: Call) -> Any:
    x, groups = fixed_along(call.padded(call["x"]), [1]), call["num_groups"]
    factors, channels = scale_and_bias(call), x.shape[1]
    for factor in factors:  # before opset 21, there may be one for each group
        require(factor.size == channels or (call.node.opset < 21 and factor.size == groups))
    factors = [jnp.repeat(factor, channels // factor.size) for factor in factors]
    y = normalized_groups(_stashed(call, x), groups, call["epsilon"], *factors)
    return x.with_stored(y.astype(x.dtype))


@lowering("LRN", raw=("x",), padding=lambda call: call.run_unmasked([1]), keeps="shape")
def local_response_normalization(
    ctx: Context,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    layout, [stored] = ctx.stored(x)
    stored, axis = ctx.array(stored), layout.axis(1)
    widths = [((size - 1) // 2, size // 2) if i == axis else (0, 0) for i in range(x.ndim)]
    squares = jnp.pad(jnp.square(widened(stored)), widths)
    sums = moving_sum(squares, size, axis)
    return layout.wrap((stored * (bias + alpha / size * sums) ** -beta).astype(stored.dtype))


@lowering("LpNormalization", gradient="mixing", padding=padded_along_axis, keeps="shape")
def lp_normalization(x: jax.Array, *, axis: int = -1, p: int = 2) -> jax.Array:
    require_one_of("p", p, (1, 2))
    sums = (magnitude(widened(x)) ** p).sum(normalize_axis(axis, x.ndim), keepdims=True)
    return (x / jnp.where(sums == 0, jnp.inf, root(sums, p))).astype(x.dtype)


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: jax.Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> jax.Array:
    mean, variance = moments(x, tuple(axes or range(x.ndim)))
    return ((x - mean) / (root(variance) + epsilon)).astype(x.dtype)


@padding_rule("MeanVarianceNormalization")
def padded_mean_variance_normalization(call: Call) -> Any:
    x = call.padded(call["x"])
    mean, variance = _true_moments(x, call.axes("axes", x.ndim) or range(x.ndim))
    return x.with_stored(((x.stored - mean) / (root(variance) + call["epsilon"])).astype(x.dtype))


def _stashed(call: Call, x: Padded) -> Padded:
    return x.with_stored(stashed(x.stored, call["stash_type"]))


def _true_moments(
    x: Padded, axes: Sequence[int], centred: bool = True
) -> tuple[jax.Array, jax.Array]:
    """The mean, or else zero, and the mean square about it. Both broadcast to `x.stored`."""
    wide = widened(x.stored)
    mean = true_mean(x, axes) if centred else jnp.zeros((), wide.dtype)
    return mean, true_mean(x.with_stored(jnp.square(wide - mean)), axes)


def normalized_groups(x: Padded, groups: int, epsilon: float, *factors: jax.Array) -> jax.Array:
    """As `x` is stored. The factors are a scale and a bias for each channel."""
    require(x.shape[1] % groups == 0)
    at, sizes = x.layout.axis(1), sorted(enumerate(x.shape), key=lambda p: x.layout.axis(p[0]))

    def split(shape: Sequence[Any]) -> tuple[Any, ...]:
        return *shape[:at], groups, x.shape[1] // groups, *shape[at + 1 :]

    parts = Padded(x.stored.reshape(split(x.stored.shape)), split([size for _, size in sizes]))
    mean, variance = _true_moments(parts, [axis for axis in range(1, parts.ndim) if axis != at])
    y = (widened(parts.stored) - mean) * inverse_root(variance, epsilon)
    return _scaled_by_channel(x, y.reshape(x.stored.shape), *factors)


def scale_and_bias(call: Call) -> list[jax.Array]:
    return [fixed_along(call.padded(x), range(x.ndim)).array for x in call.inputs[1:]]


def _scaled_by_channel(x: Padded, y: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """`y`, which is stored as `x` is, with a scale and a bias for each channel."""
    others = [x.layout.axis(axis) for axis in range(x.ndim) if axis != 1]
    return y * jnp.expand_dims(scale, others) + jnp.expand_dims(bias, others)
