"""Normalisation layers. Statistics are computed in float32 or wider."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from onnx2jax.kernels.kinks import magnitude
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
from onnx2jax.kernels.table import NORMALIZATION
from onnx2jax.lowering import Context, Tensor, lowering, normalize_axis
from onnx2jax.ops.attributes import require
from onnx2jax.ops.dispatch import run_job


@lowering("BatchNormalization", raw=("x",), untrained=("mean", "variance"), gradient="mixing")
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


@lowering(
    "LayerNormalization", gradient="mixing"
)  # onnxruntime's optimiser also writes it into older opsets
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


@lowering("RMSNormalization", since=23, gradient="mixing")
def rms_normalization(
    ctx: Context,
    x: jax.Array,
    scale: jax.Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> jax.Array:
    return divided_by_rms(ctx, stashed(x, stash_type), scale, axis, epsilon)[0]


def divided_by_rms(
    ctx: Context, x: jax.Array, scale: jax.Array, axis: int, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    """The scaled result, and the inverse of the root mean square."""
    axes = _axes_from(axis, x)
    job = Normalization(x, scale, None, axes[0], epsilon, centres=False)
    y = run_job(ctx, NORMALIZATION, job).astype(scale.dtype)
    return y, inverse_rms(x, axes, epsilon)


def _axes_from(axis: int, x: jax.Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


@lowering("InstanceNormalization", raw=("x",), gradient="mixing")
def instance_normalization(
    ctx: Context, x: Tensor, scale: jax.Array, bias: jax.Array, *, epsilon: float = 1e-5
) -> Tensor:
    layout, [stored] = ctx.stored(x)
    stored = ctx.array(stored)
    spatial = tuple(map(layout.axis, range(2, x.ndim)))
    scale, bias = (jnp.expand_dims(v, (0, *spatial)) for v in (scale, bias))
    return layout.wrap((standardize(stored, spatial, epsilon) * scale + bias).astype(stored.dtype))


@lowering("GroupNormalization", since=18, raw=("x",), gradient="mixing")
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


@lowering("LRN", raw=("x",))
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


@lowering("LpNormalization", gradient="mixing")
def lp_normalization(x: jax.Array, *, axis: int = -1, p: int = 2) -> jax.Array:
    require("p", p, (1, 2))
    sums = (magnitude(widened(x)) ** p).sum(normalize_axis(axis, x.ndim), keepdims=True)
    return (x / jnp.where(sums == 0, jnp.inf, root(sums, p))).astype(x.dtype)


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: jax.Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> jax.Array:
    mean, variance = moments(x, tuple(axes or range(x.ndim)))
    return ((x - mean) / (root(variance) + epsilon)).astype(x.dtype)
