"""Loop and Scan. They compile their body once, unless its shapes change between iterations."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.graph.nodes import Graph
from onnx2jax.kernels import loops
from onnx2jax.lowering import Context, NeedsHost, Tensor, is_known, lowering, namespace
from onnx2jax.lowering.static import is_symbolic
from onnx2jax.ops.counter_slices import with_counter_slices

Values: TypeAlias = list[Any]
#: From the iteration number and the state, to the next state and this iteration's outputs.
Step: TypeAlias = Callable[[Any, Values], tuple[Values, Values]]

# Up to this many, a loop that may stop early skips its remaining iterations one by one. Unlike
# lax.while_loop, that can be differentiated in reverse.
_MOST_SKIPPED = 4096
_MOST_TABULATED = 1 << 20


@lowering("Loop", raw=("limit", "condition", "initial"))
def loop(
    ctx: Context, limit: Tensor = None, condition: Tensor = None, *initial: Tensor, body: Graph
) -> tuple[Any, ...]:
    counted = (condition is None and limit is not None) or _never_stops(ctx, body)
    state = [np.ones((), bool) if condition is None else ctx.plain(condition).reshape(())]
    state += map(ctx.plain, initial)

    if not ctx.eager and isinstance(limit, np.ndarray) and not is_symbolic(limit):
        most = _MOST_TABULATED if counted else _MOST_SKIPPED
        body = with_counter_slices(ctx, body, limit.item()) if 0 < limit.item() <= most else body

    def step(index: Any, state: Values) -> tuple[Values, Values]:
        scalars = zip((index, state[0]), body.inputs, strict=False)
        given = [x.reshape(1) if name in body.vectors else x for x, name in scalars]
        going, *results = ctx.run(body, [*given, *state[1:]], step=index)
        going = state[0] if counted else going.reshape(())
        return [going, *results[: len(initial)]], results[len(initial) :]

    collects = len(body.outputs) > len(state)
    if ctx.eager:
        state, outputs = _run_on_host(ctx, step, state, limit, stops=True)
    elif counted and limit is not None and (collects or is_known([limit, state[0]])):
        starts = ctx.known(state[0], "".join(ctx.node.inputs[1:2]))
        count = jax.core.max_dim(ctx.known(limit, ctx.node.inputs[0]).item(), 0) if starts else 0
        state, outputs = _scan(ctx, step, state, count)
    elif collects:
        raise NeedsHost("collects an output from each iteration, and stops on a computed value")
    else:
        state, outputs = _run_while(ctx, step, state, limit), []
    return *state[1:], *outputs


def _never_stops(ctx: Context, body: Graph) -> bool:
    """Whether the body just hands its condition on, or gives a constant True."""
    name = body.outputs[0]
    for node in reversed(body.nodes):
        if node.op_type in ("Identity", "Cast") and node.outputs[0] == name:
            name = node.inputs[0]
    value = ctx.values.get(name)
    return name == body.inputs[1] or (isinstance(value, np.ndarray) and bool(value.all()))


def _run_while(ctx: Context, step: Step, state: Values, limit: Tensor) -> Values:
    def advance(index: Any, state: Values) -> Values:
        following: Values = ctx.array(step(index, state)[0])
        return following

    if isinstance(limit, np.ndarray) and not is_symbolic(limit):
        if limit.item() <= _MOST_SKIPPED:

            def unless_stopped(index: Any, state: Values) -> tuple[Values, Values]:
                return lax.cond(state[0], advance, lambda _, same: same, index, state), []

            return _scan(ctx, unless_stopped, state, max(limit.item(), 0))[0]
        if limit.item() >= np.iinfo(dtypes.canonical(np.int64)).max:  # an exporter's "no limit"
            limit = None
    last = None if limit is None else ctx.array(limit).reshape(())
    first = jnp.zeros((), dtypes.canonical(np.int64))
    try:
        _, final = lax.while_loop(
            lambda carry: carry[1][0] if last is None else carry[1][0] & (carry[0] < last),
            lambda carry: (carry[0] + 1, advance(*carry)),
            (first, loops.settled(partial(advance, first), ctx.array(state))),
        )
    except TypeError as error:
        raise _changing_state() from error
    return list(final)


def _scan(ctx: Context, step: Step, state: Values, count: int) -> tuple[Values, Values]:
    """The final state, and each output stacked over the iterations."""
    if ctx.eager:
        return _run_on_host(ctx, step, state, np.array(count), stops=False)

    def scanned(state: Values, index: jax.Array) -> tuple[Values, Values]:
        following, outputs = step(index, state)
        return ctx.array(following), ctx.array(outputs)

    try:
        return loops.scan(scanned, ctx.array(state), jnp.arange(count))
    except TypeError as error:
        raise _changing_state() from error


def _changing_state() -> NeedsHost:
    # A node's own errors are OperatorErrors by now, so a TypeError is JAX's about the carry.
    return NeedsHost("has state whose shape changes from one iteration to the next")


def _run_on_host(
    ctx: Context, step: Step, state: Values, limit: Tensor, *, stops: bool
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
    if not rows and len(ctx.node.outputs) > len(state) - stops:
        # Only the body knows the shapes of the empty outputs.
        samples = ctx.known(step(np.zeros((), np.int64), state)[1])
        return state, [np.zeros((0, *sample.shape), sample.dtype) for sample in samples]
    return state, [_stack(ctx, list(column)) for column in zip(*rows, strict=True)]


def _stack(ctx: Context, column: Values) -> Tensor:
    if any(isinstance(item, jax.core.Tracer) for item in column):
        return jnp.stack(ctx.array(column))
    return np.stack(ctx.known(column))  # in JAX, each new count would compile


@lowering("Scan", since=9, raw=("tensors",))
def scan(
    ctx: Context,
    *tensors: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    state = list(map(ctx.plain, tensors[:-num_scan_inputs]))
    sequences = []
    for x, axis, backwards in _with_defaults(
        list(map(ctx.plain, tensors[-num_scan_inputs:])), scan_input_axes, scan_input_directions
    ):
        x = namespace(x).moveaxis(x, axis, 0)
        sequences.append(x[::-1] if backwards else x)
    state, stacked = _scan(ctx, _scan_step(ctx, body, sequences), state, _length(sequences))
    outputs = _with_defaults(stacked, scan_output_axes, scan_output_directions)
    return *state, *(
        namespace(y).moveaxis(y[::-1] if back else y, 0, axis) for y, axis, back in outputs
    )


@lowering("Scan", since=8)
def scan_8(
    ctx: Context,
    lengths: jax.Array | None = None,
    *tensors: jax.Array,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    """Opset 8 has a batch axis first, and a length for each of its rows."""
    if ctx.eager:
        raise ValueError("its body has shapes that depend on values. Export with opset 9 or later")

    def row(length: Any, state: Values, given: Values) -> tuple[Values, Values]:
        count = _length(given)
        length = count if length is None else length
        backwards = jnp.maximum(length - 1 - jnp.arange(count), 0)
        sequences = [
            x[backwards] if back else x for x, _, back in _with_defaults(given, (), directions)
        ]
        step = _scan_step(ctx, body, sequences)

        def within_length(index: Any, state: Values) -> tuple[Values, Values]:
            following, outputs = map(ctx.array, step(index, state))
            kept = [jnp.where(index < length, *pair) for pair in zip(following, state, strict=True)]
            return kept, [jnp.where(index < length, y, jnp.zeros_like(y)) for y in outputs]

        return _scan(ctx, within_length, state, count)

    split = len(tensors) - num_scan_inputs
    state, outputs = jax.vmap(row)(lengths, list(tensors[:split]), list(tensors[split:]))
    return *state, *outputs


def _scan_step(ctx: Context, body: Graph, sequences: Values) -> Step:
    def item(x: Tensor, index: Any) -> Tensor:
        if x.shape[0] == 0:  # the body is still traced, for the shapes of its outputs
            return np.zeros(x.shape[1:], x.dtype)
        if is_known([x, index]):
            return x[index.item(), ...]
        return lax.dynamic_index_in_dim(ctx.array(x), index, keepdims=False)

    def step(index: Any, state: Values) -> tuple[Values, Values]:
        results = ctx.run(body, [*state, *(item(x, index) for x in sequences)], step=index)
        return results[: len(state)], results[len(state) :]

    return step


def _with_defaults(
    tensors: Values, axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Any, int, int]]:
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _length(sequences: Values) -> Any:
    if len(lengths := {x.shape[0] for x in sequences}) != 1:
        raise ValueError(f"its scanned inputs must have one length, but have {sorted(lengths)}")
    return lengths.pop()
