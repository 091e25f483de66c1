"""Normalisation layers. Over a padded axis, the statistics are those of the true elements."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.reductions import true_mean
from onnx2jax.padding.sizes import fixed, require
from onnx2jax.padding.values import Padded, broadcast, fitted


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def over_last_axes(call: Call) -> Any:
    x = call.lifted(call["x"])
    axes = range(normalize_axis(call["axis"], x.ndim), x.ndim)
    shape = broadcast(*(y.shape for y in call.inputs if y is not None))
    x = fitted(x, shape)
    factors = {
        name: fitted(call[name], shape) for name in ("scale", "bias") if call[name] is not None
    }
    if {*axes}.isdisjoint(x.padded_axes):
        y, *statistics = call.run(x=x, **factors)
        return *carried([y], shape), *carried(statistics, x.shape)
    is_layer = call.node.is_op("LayerNormalization")
    y = x.with_stored(_standardized(x, axes, call["epsilon"], centred=is_layer)).array
    y = y * call.lifted(factors["scale"]).array
    y = y + call.lifted(factors["bias"]).array if "bias" in factors else y
    return Padded.of(y.astype(call.lifted(call["x" if is_layer else "scale"]).dtype), shape)


@rule("InstanceNormalization")
def over_images(call: Call) -> Any:
    x = fixed_along(call.lifted(call["x"]), [1])
    y = _standardized(x, range(2, x.ndim), call["epsilon"])
    return _scaled(call, x, y, call["scale"], call["bias"])


@rule("GroupNormalization")
def over_groups(call: Call) -> Any:
    x, groups = fixed_along(call.lifted(call["x"]), [1]), call["num_groups"]
    require(x.shape[1] % groups == 0)
    batch, channels, *room = x.data.shape
    grouped = x.array.reshape(batch, groups, channels // groups, *room)
    parts = Padded(grouped, (x.shape[0], *grouped.shape[1:3], *x.shape[2:]))
    y = _standardized(parts, range(2, parts.ndim), call["epsilon"]).reshape(x.data.shape)
    factors = [call.lifted(call[name]).array for name in ("scale", "bias")]
    if call.node.opset < 21:  # one for each group, or already for each channel
        factors = [jnp.repeat(v, channels // v.size) for v in factors]
    return _scaled(call, Padded(x.array, x.shape), y, *factors)


@rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def with_skip(call: Call) -> Any:
    shape = broadcast(call["x"].shape, call["skip"].shape)
    fixed(shape[-1])
    return carried(call.run(x=fitted(call["x"], shape), skip=fitted(call["skip"], shape)), shape)


def _standardized(x: Padded, axes: Sequence[int], epsilon: float, centred: bool = True) -> Any:
    y = widened(x.stored) - (true_mean(x, axes) if centred else 0)
    return y * lax.rsqrt(true_mean(x.with_stored(y * y), axes) + epsilon)


def _scaled(call: Call, x: Padded, y: jax.Array, *factors: Any) -> Padded:
    """`y`, which is stored as `x` is, with a scale and a bias for each channel."""
    others = [x.layout.axis(axis) for axis in range(x.ndim) if axis != 1]
    scale, bias = (jnp.expand_dims(fixed_along(call.lifted(v), [0]).array, others) for v in factors)
    return x.with_stored((y * scale + bias).astype(x.dtype))
