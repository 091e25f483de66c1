"""Loop and Scan. A body is traced once, on padded values."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.lowering import Array, NeedsHost, normalize_axis
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.common import no_rule
from onnx2jax.padding.rules.subgraphs import (
    Traced,
    check_sizes,
    like,
    run_subgraph,
    scalar,
    tensors,
)
from onnx2jax.padding.sizes import Dim, capacity, larger, same, traced
from onnx2jax.padding.values import (
    Padded,
    Shape,
    Sized,
    varying_sizes,
)

_MOST_STEPS = 4096
#: From the iteration's number and the state: whether to go on, the next state, and the outputs.
Step: TypeAlias = Callable[[jax.Array, list[Padded]], tuple[Any, list[Any], list[Any]]]


@rule("Loop")
def loop(call: Call) -> Any:
    check_sizes(call)
    body, limit, condition = call["body"], call["limit"], call["condition"]
    state = tensors(call, call.inputs[2:])
    collects = len(body.outputs) > 1 + len(state)
    if isinstance(limit, Sized | np.ndarray):
        limit = larger(call.dims("limit")[0], 0)
    elif limit is not None:
        limit = scalar(call, limit)
    is_open = limit is None or isinstance(limit, jax.Array)

    def step(index: jax.Array, state: list[Padded]) -> tuple[Any, list[Any], list[Any]]:
        scalars: list[Array] = [index, np.array(True)]  # or the body would not be running
        named = zip(scalars, body.inputs, strict=False)
        inputs = [x.reshape(1) if name in body.vectors else x for x, name in named]
        going, *results = run_subgraph(call, body, [*inputs, *state], index)
        going = np.array(True) if condition is None and limit is not None else going
        if collects and (is_open or not _is_true(going) or not _is_true(condition)):
            raise NeedsHost("collects an output from each iteration, and stops on a computed value")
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
    shapes, outer = list[Shape](), len(call.ledger.places)

    def once(index: jax.Array, arrays: list[jax.Array]) -> Any:
        state = [Padded(y, x.shape) for y, x in zip(arrays, initial, strict=True)]
        going, following, outputs = step(index, state)
        going, following = scalar(call, going), like(call, following, initial)
        outputs = tensors(call, outputs)
        if any(size.late and max(size.roots) >= outer for size in varying_sizes(outputs)):
            raise no_rule(call, "where it collects outputs whose sizes depend on values")
        shapes.extend(y.shape for y in outputs)
        return going, following, [y.array for y in outputs]

    # The outputs' buffers can be made only once the body has been traced.
    zero, arrays = jnp.zeros((), dtypes.canonical(np.int64)), [x.array for x in initial]
    body = Traced.of(call, once, zero, arrays)
    buffers = [jnp.zeros((max(capacity(limit), 1), *y.shape), y.dtype) for y in body.types[2]]
    last = traced(limit)

    def goes_on(carry: Any) -> Any:
        index, going, *_, sound = carry
        return going & sound & (last is None or index < last)

    def advanced(carry: Any) -> Any:
        index, _, arrays, buffers, _ = carry
        (going, arrays, outputs), sound = body(index, arrays)
        pairs = zip(buffers, outputs, strict=True)
        buffers = [lax.dynamic_update_index_in_dim(ys, y, index, 0) for ys, y in pairs]
        return index + 1, going, arrays, buffers, sound

    def skipping(_: Any, carry: Any) -> Any:
        return lax.cond(goes_on(carry), advanced, lambda carry: carry, carry)

    start = zero, scalar(call, condition), arrays, buffers, jnp.array(True)
    is_open = limit is None or isinstance(limit, jax.Array)
    if call.ledger.can_fall_back or is_open or capacity(limit) > _MOST_STEPS:
        *_, arrays, buffers, sound = lax.while_loop(goes_on, advanced, start)
    else:  # a fixed number of steps has gradients
        *_, arrays, buffers, sound = lax.fori_loop(0, capacity(limit), skipping, start)
    if body.has_checks:
        call.ledger.check(sound)
    state = [Padded.of(y, x.shape) for y, x in zip(arrays, initial, strict=True)]
    return state, [Padded.of(y, (limit, *shape)) for y, shape in zip(buffers, shapes, strict=True)]


def _is_true(condition: Any) -> bool:
    return condition is None or (isinstance(condition, np.ndarray) and bool(condition.all()))
