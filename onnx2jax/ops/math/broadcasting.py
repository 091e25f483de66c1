"""Registering binary operators, whose broadcasting changed in opset 7."""

from collections.abc import Callable
from typing import Any

import jax

from onnx2jax.lowering import Array, lowering, normalize_axis
from onnx2jax.lowering.registry import Function
from onnx2jax.padding import Call
from onnx2jax.padding.broadcasting import padded_at_axis


def binary(op_type: str, **roles: Any) -> Callable[[Function], Function]:
    """Register `function(a, b)`, which folds, with NumPy's broadcasting and with the older kind."""

    def register(function: Function) -> Function:
        legacy_binary(op_type, **roles)(function)
        return lowering(op_type, since=7, elementwise=True, folds=True, **roles)(function)

    return register


def legacy_binary(op_type: str, **roles: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        @lowering(op_type, padding=padded_legacy, **roles)
        def aligned(
            a: jax.Array, b: jax.Array, *, broadcast: int = 0, axis: int | None = None
        ) -> Array:
            if broadcast and axis is not None:
                # `axis` lines up b's first axis with that one of a, not its last with a's last.
                b = b.reshape(b.shape + (1,) * (a.ndim - normalize_axis(axis, a.ndim) - b.ndim))
            result: Array = function(a, b)
            return result

        return function

    return register


def padded_legacy(call: Call) -> Any:
    return padded_at_axis(call, call["axis"] if call["broadcast"] else None)
