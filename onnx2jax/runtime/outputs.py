"""From the interpreter's kinds of value to what the user gets."""

from contextlib import suppress
from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.lowering import Weight
from onnx2jax.lowering.values import is_host_only, to_jax
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource
from onnx2jax.runtime.wide.results import narrowed_apart


def finished(name: str, value: Any, weights: WeightSource, target: Target) -> Any:
    if isinstance(value, dict) or value is None:
        return value
    if isinstance(value, list):
        return [x if type(x) is dict else finished(name, x, weights, target) for x in value]
    if isinstance(value, Weight):
        value = weights.arrays([value], target.placement)[0].copy()  # the user may donate it
    elif not isinstance(value, jax.Array):
        value = value.copy()  # it may be a cached constant, or the caller's own input
        if is_host_only(value):
            return value
        if not target.traced:
            return jax.device_put(value, target.placement)
        with suppress(dtypes.Needs64Bits):
            return to_jax(value)
        with jax.core.eval_context(), jax.enable_x64(True):
            value = jax.device_put(value)
    return value if target.x64 or not dtypes.is_wide(value.dtype) else narrowed_apart(name, value)
