"""The interpreter. Running it on tracers is what turns a graph into a JAX function."""

from typing import Any

import jax

from onnx2jax.ir import Graph
from onnx2jax.lowering import Context
from onnx2jax.lowering.evaluate import evaluate


def interpret(graph: Graph, values: dict[str, Any], ctx: Context) -> list[Any]:
    """The graph's outputs. `values` holds its inputs and captures, and gains every result."""
    for node in graph.nodes:
        with jax.named_scope(node.label):
            values.update(evaluate(node, values, ctx))
    return [values[name] for name in graph.outputs]
