"""What the rules of several families share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.lowering import ChannelsLast
from onnx2jax.padding.call import Call
from onnx2jax.padding.values import Padded, broadcast, product, same_shape, varying_sizes
from onnx2jax.sizes.expressions import Dim, NoRule, is_proved, larger, require, traced

OUTSIDE = "an index is outside its axis"


def check_lengths(call: Call, lengths: Any, size: Dim) -> None:
    """Refuse a true length that is beyond the true size."""
    given = call.lifted(lengths).masked(0).array
    call.context.refuse((given < 0) | (given > traced(size)), "a length does not fit its axis")


def no_rule(call: Call, circumstance: str) -> NoRule:
    """The error for a node that a rule cannot serve after all."""
    reads = [call.values[name] for name in call.node.reads]
    return NoRule(f"has no rule for padding {circumstance}", varying_sizes(reads))


def data_of(x: Any) -> Any:
    """Any value, as a lowering takes it."""
    return x.data if isinstance(x, Padded) else x


def lengths_within(call: Call, name: str, most: int) -> list[Dim]:
    """`call.dims`, for lengths that the node refuses above `most`. That bounds computed ones."""
    if call.env.can_fall_back or not isinstance(given := call[name], jax.Array):
        return call.dims(name)
    call.env.check(((given >= 0) & (given <= most)).all())
    return [call.env.count(length, most) for length in jnp.clip(given, 0, most).ravel()]


def require_to_read(condition: Dim, *result: Dim) -> None:
    """What a node needs of its input, unless one of these sizes of its result is zero."""
    require(larger(condition, product(result) == 0) if is_proved(condition) else condition)


def broadcasts_to(shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    same_shape(target, broadcast(target, shape))


def image(call: Call) -> Padded:
    """The input `x` as (N, C, ...), even if the node's attribute puts its channels last."""
    x = call.lifted(call["x"])
    if not call["channels_last"]:
        return x
    return Padded(ChannelsLast(x.array), (x.shape[0], x.shape[-1], *x.shape[1:-1]))


def with_channels_last(x: Padded) -> Padded:
    """From (N, C, ...) to (N, ..., C)."""
    data = x.stored if x.layout.channels_last else jnp.moveaxis(x.stored, 1, -1)
    return Padded(data, (x.shape[0], *x.shape[2:], x.shape[1]))
