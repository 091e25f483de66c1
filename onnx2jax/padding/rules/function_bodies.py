"""Operators that run as the ONNX function that defines them. Its nodes have rules of their own."""

from dataclasses import replace
from typing import Any

from onnx2jax.ir import Graph
from onnx2jax.lowering import Context
from onnx2jax.padding.call import FUNCTION_BODY, Call, rule
from onnx2jax.padding.interpreter import run_nodes


@rule(FUNCTION_BODY)
def by_definition(call: Call) -> Any:
    def run_graph(graph: Graph, values: dict[str, Any], _: Context) -> list[Any]:
        run_nodes(graph, values, call.ctx, call.env)
        return [values[name] for name in graph.outputs]

    ctx = replace(call.ctx, node=call.node, run_graph=run_graph)
    return call.node.lowering.function(ctx, *call.inputs, **call.node.attributes)
