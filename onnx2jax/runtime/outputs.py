"""From the interpreter's kinds of value to what the user gets."""

from typing import Any

import jax

from onnx2jax.errors import InputError
from onnx2jax.lowering import Weight
from onnx2jax.lowering.values import is_host_only, to_jax
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource


def finished(value: Any, weights: WeightSource, target: Target) -> Any:
    if isinstance(value, (dict, jax.Array)) or value is None:
        return value
    if isinstance(value, list):
        return [x if type(x) is dict else finished(x, weights, target) for x in value]
    if isinstance(value, Weight):
        return weights.arrays([value], target.placement)[0].copy()  # the user may donate it
    value = value.copy()  # it may be a cached constant, or the caller's own input
    if is_host_only(value):
        return value
    if not target.traced:
        return jax.device_put(value, target.placement)
    try:
        return to_jax(value)
    except OverflowError as error:
        raise InputError(f"in a constant output, {error}") from error
