"""Branches and loops. A body is traced once, on padded values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.ir import Graph
from onnx2jax.lowering import Array, Context, NeedsHost, normalize_axis
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.interpreter import run_nodes
from onnx2jax.padding.rules.common import no_rule
from onnx2jax.padding.sizes import Dim, capacity, is_late, larger, same, traced
from onnx2jax.padding.values import (
    Padded,
    Shape,
    Sized,
    is_varying,
    same_shape,
    varying_sizes,
    vector,
)

#: From the iteration's number and the state: whether to go on, the next state, and the outputs.
Step: TypeAlias = Callable[[jax.Array, list[Padded]], tuple[Any, list[Any], list[Any]]]


@rule("If")
def branch(call: Call) -> Any:
    if isinstance(call["condition"], Sized | np.ndarray):
        [chosen] = call.dims("condition")
        return tuple(run_subgraph(call, call["then_branch" if chosen else "else_branch"]))
    _check_sizes(call)
    first: list[Padded] = []

    def taken(graph: Graph) -> tuple[list[jax.Array], jax.Array]:
        with call.ledger.nested() as checks:
            outputs = run_subgraph(call, graph)
            first[:] = first or _tensors(call, outputs)
            return _like(call, outputs, first), _all(checks)

    branches = (partial(taken, call[name]) for name in ("then_branch", "else_branch"))
    arrays, sound = lax.cond(_scalar(call, call["condition"]), *branches)
    call.doubt(sound)
    return tuple(Padded.of(y, x.shape) for y, x in zip(arrays, first, strict=True))


@rule("Loop")
def loop(call: Call) -> Any:
    _check_sizes(call)
    body, limit, condition = call["body"], call["limit"], call["condition"]
    state = _tensors(call, call.inputs[2:])
    collects = len(body.outputs) > 1 + len(state)
    if isinstance(limit, Sized | np.ndarray):
        limit = larger(call.dims("limit")[0], 0)
    elif limit is not None:
        limit = _scalar(call, limit)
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
    _check_sizes(call)
    if call.node.lowering.since < 9:
        raise no_rule(call, "before opset 9")
    split = len(call.inputs) - call["num_scan_inputs"]
    count = reduce(
        same, (x.shape[axis] for x, axis, _ in _scanned(call, call.inputs[split:], "in"))
    )
    tensors = _tensors(call, call.inputs)
    sequences = [
        (_moved(x, axis, 0), backwards)
        for x, axis, backwards in _scanned(call, tensors[split:], "in")
    ]

    def step(index: jax.Array, state: list[Padded]) -> tuple[Any, list[Any], list[Any]]:
        items = []
        for x, backwards in sequences:
            at = traced(count) - 1 - index if backwards else index
            items.append(Padded(lax.dynamic_index_in_dim(x.array, at, keepdims=False), x.shape[1:]))
        results = run_subgraph(call, call["body"], [*state, *items], index)
        return None, results[:split], results[split:]

    state, outputs = _iterated(call, step, tensors[:split], count, None)
    return *state, *(
        _moved(y.cut(0, count - 1, count, -1) if backwards else y, 0, axis)
        for y, axis, backwards in _scanned(call, outputs, "out")
    )


def _scanned(call: Call, tensors: Sequence[Any], way: str) -> list[tuple[Any, int, int]]:
    """Each of a Scan's inputs or outputs, with its axis and whether it runs backwards."""
    zeros = [0] * len(tensors)
    axes, directions = (call[f"scan_{way}put_{name}"] or zeros for name in ("axes", "directions"))
    columns = zip(tensors, axes, directions, strict=True)
    return [(x, normalize_axis(axis, x.ndim), backwards) for x, axis, backwards in columns]


def _moved(x: Padded, source: int, destination: int) -> Padded:
    shape = list(x.shape)
    shape.insert(destination, shape.pop(source))
    return Padded(jnp.moveaxis(x.array, source, destination), tuple(shape))


def _iterated(
    call: Call, step: Step, initial: list[Padded], limit: Dim | jax.Array | None, condition: Any
) -> tuple[list[Padded], list[Padded]]:
    """The final state, and each output stacked over the iterations."""
    shapes: list[Shape] = []

    def once(index: jax.Array, arrays: list[jax.Array]) -> Any:
        with call.ledger.nested() as checks:
            state = [Padded(y, x.shape) for y, x in zip(arrays, initial, strict=True)]
            going, following, outputs = step(index, state)
            going, following = _scalar(call, going), _like(call, following, initial)
            outputs = _tensors(call, outputs)
        shapes.extend(y.shape for y in outputs)
        return going, following, [y.array for y in outputs], _all(checks)

    # The outputs' buffers can be made only once the body has been traced.
    zero, arrays = jnp.zeros((), dtypes.canonical(np.int64)), [x.array for x in initial]
    body, types = jax.make_jaxpr(once, return_shape=True)(zero, arrays)
    buffers = [jnp.zeros((max(capacity(limit), 1), *y.shape), y.dtype) for y in types[2]]
    last = traced(limit)

    def goes_on(carry: Any) -> Any:
        index, going, *_, sound = carry
        return going & sound & (last is None or index < last)

    def advanced(carry: Any) -> Any:
        index, _, arrays, buffers, _ = carry
        results = jax.core.eval_jaxpr(body.jaxpr, body.consts, index, *arrays)
        going, arrays, outputs, sound = jax.tree.unflatten(jax.tree.structure(types), results)
        pairs = zip(buffers, outputs, strict=True)
        buffers = [lax.dynamic_update_index_in_dim(ys, y, index, 0) for ys, y in pairs]
        return index + 1, going, arrays, buffers, sound

    start = zero, _scalar(call, condition), arrays, buffers, jnp.array(True)
    *_, arrays, buffers, sound = lax.while_loop(goes_on, advanced, start)
    call.doubt(sound)
    state = [Padded.of(y, x.shape) for y, x in zip(arrays, initial, strict=True)]
    return state, [Padded.of(y, (limit, *shape)) for y, shape in zip(buffers, shapes, strict=True)]


def run_subgraph(
    call: Call, graph: Graph, inputs: Sequence[Any] = (), step: Any = None
) -> list[Any]:
    """A subgraph's outputs. The context binds its inputs, and gives each step its own key."""
    outputs: list[Any] = []

    def run_graph(graph: Graph, values: dict[str, Any], _: Context) -> list[Any]:
        run_nodes(graph, values, call.ctx, call.ledger)
        outputs.extend(values[name] for name in graph.outputs)
        return []

    replace(call.ctx, values=call.values, run_graph=run_graph).run(graph, inputs, step=step)
    return outputs


def _check_sizes(call: Call) -> None:
    """What a body assumes of a size holds outside it too, so the host must be able to check it."""
    reads = [call.values[name] for name in call.node.reads]
    if not is_varying(reads):
        raise NeedsHost("has a subgraph whose shapes depend on values")
    if any(map(is_late, varying_sizes(reads))):
        raise no_rule(call, "of a size that depends on values")


def _tensors(call: Call, values: Sequence[Any]) -> list[Padded]:
    if not all(hasattr(x, "shape") for x in values):
        raise no_rule(call, "with sequences or optionals")
    tensors = [*map(call.lifted, values)]
    if any(map(is_late, varying_sizes(tensors))):
        raise no_rule(call, "of a size that depends on values")
    return tensors


def _like(call: Call, values: list[Any], models: list[Padded]) -> list[jax.Array]:
    """Their arrays, which must have the models' shapes, and get their room."""
    for x, model in zip(values, models, strict=True):
        same_shape(x.shape, model.shape)
    pairs = zip(_tensors(call, values), models, strict=True)
    return [x.with_room(model.data.shape).array for x, model in pairs]


def _scalar(call: Call, x: Any) -> jax.Array:
    """The one element of a condition or a limit. An absent condition is true."""
    return jnp.array(True) if x is None else call.lifted(call.op("Reshape", x, vector([]))).array


def _is_true(condition: Any) -> bool:
    return condition is None or (isinstance(condition, np.ndarray) and bool(condition.all()))


def _all(checks: list[tuple[Any, jax.Array]]) -> jax.Array:
    return reduce(lax.bitwise_and, [check for _, check in checks], jnp.array(True))
