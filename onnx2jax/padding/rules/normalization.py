"""Normalisation layers. Over a padded axis, the statistics are those of the true elements."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.kernels.normalization import as_statistic, inverse_root, root, stashed, widened
from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched,
)
from onnx2jax.padding.rules.common import broadcasts_to, data_of, image, with_channels_last
from onnx2jax.padding.rules.reductions import true_mean
from onnx2jax.padding.values import Padded, broadcast
from onnx2jax.sizes.expressions import (
    fixed,
    require,
)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def over_last_axes(call: Call) -> Any:
    call = stretched(call)
    shape = broadcast(*(x.shape for x in call.inputs if x is not None))
    x, *factors = (call.lifted(x) for x in call.inputs if x is not None)
    first = normalize_axis(call["axis"], x.ndim)
    if all(axis < first for axis in x.padded_axes):
        y, *statistics = call.run_on([*map(data_of, call.inputs)])
        return *carried([y], shape), *carried(statistics, x.shape[:first])
    x, is_layer = Padded(x.array, x.shape), call.node.is_op("LayerNormalization")
    wide = _stashed(call, x)
    mean, variance = _moments(wide, range(first, x.ndim), centred=is_layer)
    inverse = inverse_root(variance, call["epsilon"])
    y = (widened(wide.stored) - mean) * inverse * factors[0].array
    y = y + factors[1].array if factors[1:] else y
    given = [mean, inverse] if is_layer else [inverse]
    statistics = [as_statistic(z, call["stash_type"]) for z in given]
    y = y.astype(x.dtype if is_layer else factors[0].dtype)
    return Padded.of(y, shape), *carried(statistics, x.shape[:first])


@rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def with_skip(call: Call) -> Any:
    call = stretched(call)
    shape = broadcast(*(x.shape for x in call.inputs if x is not None))
    broadcasts_to(shape, broadcast(call["x"].shape, call["skip"].shape))
    fixed(shape[-1])
    return carried(call.run(x=call["x"], skip=call["skip"]), shape[:-1])


@rule("MeanVarianceNormalization")
def over_axes(call: Call) -> Any:
    x = call.lifted(call["x"])
    mean, variance = _moments(x, call.axes("axes", x.ndim) or range(x.ndim))
    return x.with_stored(((x.stored - mean) / (root(variance) + call["epsilon"])).astype(x.dtype))


@rule("InstanceNormalization")
def over_images(call: Call) -> Any:
    x = fixed_along(call.lifted(call["x"]), [1])
    mean, variance = _moments(x, range(2, x.ndim))
    y = (widened(x.stored) - mean) * inverse_root(variance, call["epsilon"])
    return x.with_stored(_scaled(x, y, *_factors(call)).astype(x.dtype))


@rule("GroupNormalization")
def over_groups(call: Call) -> Any:
    x, groups = fixed_along(call.lifted(call["x"]), [1]), call["num_groups"]
    factors, channels = _factors(call), x.shape[1]
    for factor in factors:  # before opset 21, there may be one for each group
        require(factor.size == channels or (call.node.opset < 21 and factor.size == groups))
    factors = [jnp.repeat(factor, channels // factor.size) for factor in factors]
    y = _scaled(x, _standardized_groups(_stashed(call, x), groups, call["epsilon"]), *factors)
    return x.with_stored(y.astype(x.dtype))


@rule("com.microsoft.GroupNorm")
def over_groups_with_activation(call: Call) -> Any:
    require(call["activation"] in (0, 1))
    x = fixed_along(image(call), [1])
    y = _scaled(x, _standardized_groups(x, call["groups"], call["epsilon"]), *_factors(call))
    result = x.with_stored((jax.nn.silu(y) if call["activation"] else y).astype(x.dtype))
    return with_channels_last(result) if call["channels_last"] else result


def _stashed(call: Call, x: Padded) -> Padded:
    return x.with_stored(stashed(x.stored, call["stash_type"]))


def _moments(x: Padded, axes: Sequence[int], centred: bool = True) -> tuple[jax.Array, jax.Array]:
    """The mean, or else zero, and the mean square about it. Both broadcast to `x.stored`."""
    wide = widened(x.stored)
    mean = true_mean(x, axes) if centred else jnp.zeros((), wide.dtype)
    return mean, true_mean(x.with_stored(jnp.square(wide - mean)), axes)


def _standardized_groups(x: Padded, groups: int, epsilon: float) -> jax.Array:
    """As `x` is stored."""
    require(x.shape[1] % groups == 0)
    at, sizes = x.layout.axis(1), sorted(enumerate(x.shape), key=lambda p: x.layout.axis(p[0]))

    def split(shape: Sequence[Any]) -> tuple[Any, ...]:
        return *shape[:at], groups, x.shape[1] // groups, *shape[at + 1 :]

    parts = Padded(x.stored.reshape(split(x.stored.shape)), split([size for _, size in sizes]))
    mean, variance = _moments(parts, [axis for axis in range(1, parts.ndim) if axis != at])
    y = (widened(parts.stored) - mean) * inverse_root(variance, epsilon)
    return y.reshape(x.stored.shape)


def _factors(call: Call) -> list[jax.Array]:
    """The scale and the bias."""
    return [fixed_along(call.lifted(x), range(x.ndim)).array for x in call.inputs[1:]]


def _scaled(x: Padded, y: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """`y`, which is stored as `x` is, with a scale and a bias for each channel."""
    others = [x.layout.axis(axis) for axis in range(x.ndim) if axis != 1]
    return y * jnp.expand_dims(scale, others) + jnp.expand_dims(bias, others)
