"""Loop and Scan. A body is traced once, on padded values."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.lowering import NeedsHost, normalize_axis
from onnx2jax.ops.control import flow
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.common import no_rule
from onnx2jax.padding.rules.states import Packed, State
from onnx2jax.padding.rules.subgraphs import (
    Traced,
    check_sizes,
    run_subgraph,
    scalar,
    tensors,
)
from onnx2jax.padding.values import (
    Padded,
    Shape,
    Sized,
    varying_sizes,
    vector,
)
from onnx2jax.sizes.expressions import Dim, capacity, hint, larger, same, traced

_MOST_SKIPPED, _MOST_TRACES = 4096, 6
# A loop that stops on a computed value is weighed as if it ran this often.
_ASSUMED_TRIPS = 64
#: The number of an iteration, whether to run it, its state, and whether all checks have passed.
Carry: TypeAlias = tuple[jax.Array, jax.Array, Packed, jax.Array]
#: From the iteration's number and the state: whether to go on, the next state, and the outputs.
Step: TypeAlias = Callable[[jax.Array, list[Padded]], tuple[Any, list[Any], list[Any]]]


@rule("Loop")
def loop(call: Call) -> Any:
    check_sizes(call)
    body, limit, condition = call["body"], call["limit"], call["condition"]
    state = tensors(call, call.inputs[2:])
    if isinstance(limit, Sized | np.ndarray):
        limit = larger(call.dims("limit")[0], 0)
    elif limit is not None:
        limit = scalar(call, limit)
    is_open = limit is None or isinstance(limit, jax.Array)

    def step(index: jax.Array, state: list[Padded]) -> tuple[Any, list[Any], list[Any]]:
        number: Any = index
        if not (is_open or call.env.can_fall_back):  # it may decide a shape
            number = Sized.of([call.env.count(index, max(capacity(limit) - 1, 0))], (), np.int64)
        scalars = number, np.array(True)  # or the body would not be running
        named = zip(scalars, body.inputs, strict=False)
        inputs = [
            call.op("Reshape", x, vector([1])) if name in body.vectors else x for x, name in named
        ]
        going, *results = run_subgraph(call, body, [*inputs, *state], index)
        going = np.array(True) if condition is None and limit is not None else going
        return going, results[: len(state)], results[len(state) :]

    state, outputs = _iterated(call, step, state, limit, condition)
    return *state, *outputs


@rule("Scan")
def scan(call: Call) -> Any:
    check_sizes(call)
    if call.node.lowering.since < 9:
        raise no_rule(call, "before opset 9")
    split = len(call.inputs) - call["num_scan_inputs"]
    count = reduce(
        same, (x.shape[axis] for x, axis, _ in _scanned(call, call.inputs[split:], "in"))
    )
    inputs = tensors(call, call.inputs)
    sequences = [
        (_moved(x, axis, 0), backwards)
        for x, axis, backwards in _scanned(call, inputs[split:], "in")
    ]

    def step(index: jax.Array, state: list[Padded]) -> tuple[Any, list[Any], list[Any]]:
        items = []
        for x, backwards in sequences:
            at = traced(count) - 1 - index if backwards else index
            items.append(Padded(lax.dynamic_index_in_dim(x.array, at, keepdims=False), x.shape[1:]))
        results = run_subgraph(call, call["body"], [*state, *items], index)
        return None, results[:split], results[split:]

    state, outputs = _iterated(call, step, inputs[:split], count, None)
    return *state, *(
        _moved(y.cut(0, count - 1, count, -1) if backwards else y, 0, axis)
        for y, axis, backwards in _scanned(call, outputs, "out")
    )


def _scanned(call: Call, values: Sequence[Any], way: str) -> list[tuple[Any, int, int]]:
    """Each of a Scan's inputs or outputs, with its axis and whether it runs backwards."""
    zeros = [0] * len(values)
    axes, directions = (call[f"scan_{way}put_{name}"] or zeros for name in ("axes", "directions"))
    columns = zip(values, axes, directions, strict=True)
    return [(x, normalize_axis(axis, x.ndim), backwards) for x, axis, backwards in columns]


def _moved(x: Padded, source: int, destination: int) -> Padded:
    shape = list(x.shape)
    shape.insert(destination, shape.pop(source))
    return Padded(jnp.moveaxis(x.array, source, destination), tuple(shape))


def _iterated(
    call: Call, step: Step, initial: list[Padded], limit: Dim | jax.Array | None, condition: Any
) -> tuple[list[Padded], list[Padded]]:
    """The final state, and each output stacked over the iterations."""
    env, is_open = call.env, limit is None or isinstance(limit, jax.Array)
    most = None if is_open or env.can_fall_back else capacity(limit)
    state = State(call, initial, most)
    shapes, outer = list[Shape](), len(env.places)
    ends_early = not _is_true(condition)

    def once(index: jax.Array, packed: Packed) -> Any:
        nonlocal ends_early
        current = state.unpacked(packed)
        going, following, outputs = step(index, current)
        ends_early |= not _is_true(going)
        going, packed = scalar(call, going), state.following(current, following)
        outputs = tensors(call, outputs)
        if any(size.data_dependent and max(size.roots) >= outer for size in varying_sizes(outputs)):
            raise no_rule(call, "where it collects outputs whose sizes depend on values")
        if outputs and (is_open or (ends_early and env.can_fall_back)):
            raise NeedsHost("collects an output from each iteration, and stops on a computed value")
        shapes[:] = (y.shape for y in outputs)
        return going, packed, [y.array for y in outputs]

    def expected_trips() -> Dim:
        if is_open:
            return _ASSUMED_TRIPS
        return min(hint(limit), _ASSUMED_TRIPS) if ends_early else limit

    # The state's room and the outputs' buffers are known only once the body has been traced.
    zero = jnp.zeros((), dtypes.canonical(np.int64))
    for _ in range(_MOST_TRACES):
        rooms, packed = dict(state.rooms), state.packed(initial)
        with env.repeating(expected_trips):
            body = Traced.of(call, once, zero, packed)
        if state.rooms == rooms:
            break
    else:
        raise no_rule(call, "while its state grows without a bound")
    start = zero, scalar(call, condition), packed, jnp.array(True)
    skips = most is not None and most <= _MOST_SKIPPED
    (trips, _, packed, sound), buffers = (_skipping if skips else _stopping)(body, start, limit)
    if body.has_checks:
        env.check(sound)
    rows = env.count(trips, capacity(limit)) if ends_early and shapes else limit
    outputs = [Padded.of(y, (rows, *shape)) for y, shape in zip(buffers, shapes, strict=True)]
    return state.unpacked(packed), outputs


def _stopping(body: Traced, start: Carry, limit: Any) -> tuple[Carry, list[jax.Array]]:
    rows = max(capacity(limit), 1) if body.types[2] else 0
    buffers, last = [jnp.zeros((rows, *y.shape), y.dtype) for y in body.types[2]], traced(limit)

    def advanced(pair: Any) -> Any:
        (index, *_), (carry, outputs) = pair[0], _advanced(body, pair[0])
        columns = zip(pair[1], outputs, strict=True)
        return carry, [lax.dynamic_update_index_in_dim(ys, y, index, 0) for ys, y in columns]

    return flow.while_loop(
        body.faults, lambda pair: _goes_on(pair[0], last), advanced, (start, buffers)
    )


def _skipping(body: Traced, start: Carry, limit: Dim) -> tuple[Carry, list[jax.Array]]:
    """It takes all the steps that there is room for, and so it has gradients."""
    blanks, last = [jnp.zeros(y.shape, y.dtype) for y in body.types[2]], traced(limit)

    def step(carry: Carry, _: None) -> Any:
        return flow.cond(
            body.faults,
            _goes_on(carry, last),
            partial(_advanced, body),
            lambda x: (x, blanks),
            carry,
        )

    return flow.scan(body.faults, step, start, None, length=capacity(limit))


def _goes_on(carry: Carry, last: Any) -> jax.Array:
    index, going, _, sound = carry
    return going & sound & (last is None or index < last)


def _advanced(body: Traced, carry: Carry) -> tuple[Carry, list[jax.Array]]:
    index, _, packed, _ = carry
    (going, packed, outputs), sound = body(index, packed)
    return (index + 1, going, packed, sound), outputs


def _is_true(condition: Any) -> bool:
    return condition is None or (isinstance(condition, np.ndarray) and bool(condition.all()))
