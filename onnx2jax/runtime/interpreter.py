"""The interpreter. Running it on tracers is what turns a graph into a JAX function."""

from collections.abc import Callable
from typing import Any

import jax

from onnx2jax.ir import Graph
from onnx2jax.lowering import ChannelsLast, Context
from onnx2jax.lowering.evaluate import evaluate
from onnx2jax.runtime.blocks import blocks
from onnx2jax.support import compat


def interpret(graph: Graph, values: dict[str, Any], ctx: Context) -> list[Any]:
    """The graph's outputs. `values` holds its inputs and captures, and gains its results."""
    if ctx.options.checkpoint and ctx.under_transform:  # a direct call has no derivatives
        for block in blocks(graph):
            values.update(_recomputed(block, values, ctx))
    else:
        _run(graph, values, ctx)
    return [values[name] for name in graph.outputs]


def _run(graph: Graph, values: dict[str, Any], ctx: Context) -> None:
    for node in graph.nodes:
        with jax.named_scope(node.label):
            values.update(evaluate(node, values, ctx))


def _recomputed(block: Graph, values: dict[str, Any], ctx: Context) -> dict[str, Any]:
    """The block's outputs. Only the arrays among them go through JAX; known values stay known."""
    rebuilders: dict[str, Any] = {}  # they hold no tracer, which must not outlive its trace

    def arrays() -> Any:
        inner = {name: values[name] for name in block.captures}
        _, fault = ctx.faults.apart(_run, block, inner, ctx)
        results = {name: inner[name] for name in block.outputs}
        rebuilders.update(jax.tree.map(_rebuilder, results))
        return jax.tree.map(_array_in, results), fault

    operands = jax.tree.map(_array_in, [values[name] for name in block.captures])
    traced, fault = compat.checkpointed(arrays, jax.tree.leaves(operands))
    ctx.faults.add(fault)
    return dict(jax.tree.map(lambda rebuild, array: rebuild(array), rebuilders, traced))


def _array_in(value: Any) -> jax.Array | None:
    if isinstance(value, ChannelsLast):
        return value.stored
    return value if isinstance(value, jax.Array) else None


def _rebuilder(value: Any) -> Callable[[Any], Any]:
    """The reverse of `_array_in`."""
    if isinstance(value, ChannelsLast):
        return ChannelsLast
    return (lambda array: array) if isinstance(value, jax.Array) else lambda _: value
