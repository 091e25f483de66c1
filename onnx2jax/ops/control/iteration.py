"""Running a body many times, for Loop and Scan: as one compiled scan, or on the host."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.lowering import Array, Context, NeedsHost, Tensor
from onnx2jax.ops.control import flow

Values: TypeAlias = list[Any]
#: From the iteration number and the state, to the next state and this iteration's outputs.
Step: TypeAlias = Callable[[Array, Values], tuple[Values, Values]]


def iterate(ctx: Context, step: Step, state: Values, count: int) -> tuple[Values, Values]:
    """The final state, and each output stacked over the iterations."""
    if ctx.eager:
        return iterate_on_host(ctx, step, state, np.array(count), stops=False)

    def scanned(state: Values, index: jax.Array) -> tuple[Values, Values]:
        following, outputs = step(index, state)
        return ctx.array(following), ctx.array(outputs)

    try:
        return flow.scan(ctx.faults, scanned, ctx.array(state), jnp.arange(count))
    except TypeError as error:
        raise changing_state() from error


def changing_state() -> NeedsHost:
    # A node's own errors are OperatorErrors by now, so a TypeError is JAX's about the carry.
    return NeedsHost("has state whose shape changes from one iteration to the next")


def iterate_on_host(
    ctx: Context, step: Step, state: Values, limit: Tensor | None, *, stops: bool
) -> tuple[Values, Values]:
    """A Python loop. If it `stops`, the state's first entry says whether to go on."""
    try:
        indices = itertools.count() if limit is None else range(ctx.known(limit).item())
        rows = []
        for index in indices:
            if stops and not ctx.known(state[0]):
                break
            state, outputs = step(np.array(index, np.int64), state)
            rows.append(outputs)
    except NeedsHost as need:
        raise NeedsHost("has results whose shapes depend on how often it runs") from need
    return state, [_stack(ctx, list(column)) for column in zip(*rows, strict=True)]


def _stack(ctx: Context, column: Values) -> Array:
    if any(isinstance(item, jax.core.Tracer) for item in column):
        return jnp.stack(ctx.array(column))
    return np.stack(ctx.known(column))  # in JAX, each new count would compile
