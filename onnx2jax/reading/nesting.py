"""Measuring how deep and how large a graph becomes once its functions are inlined."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from onnx2jax.ir import Graph, Limits
from onnx2jax.reading.parsing import Function


class _Nesting(NamedTuple):
    subgraph_depth: int
    function_depth: int
    own_nodes: int
    function_nodes: int


def check_nesting(graph: Graph, functions: Mapping[str, Function], limits: Limits) -> None:
    """Each function is measured once, so this is quick however often the calls multiply."""
    calls = {
        name: {node.operator for node in function.body.walk() if node.operator in functions}
        for name, function in functions.items()
    }
    measured: dict[str, _Nesting] = {}
    try:
        for name in TopologicalSorter(calls).static_order():
            measured[name] = _measure(functions[name].body, measured)
    except CycleError as error:
        raise ValueError(f"the function {error.args[1][0]!r} calls itself") from None
    subgraphs, depth, _, nodes = _measure(graph, measured)
    limits.check("subgraph_depth", subgraphs, f"its subgraphs nest {subgraphs} deep")
    limits.check("function_depth", depth, f"its functions call each other {depth} deep")
    limits.check("function_nodes", nodes, f"its functions expand to {nodes:,} nodes")


def _measure(graph: Graph, measured: Mapping[str, _Nesting]) -> _Nesting:
    subgraph_depth, function_depth, own_nodes, function_nodes = 0, 0, len(graph.nodes), 0
    for node in graph.nodes:
        if callee := measured.get(node.operator):
            subgraph_depth = max(subgraph_depth, callee.subgraph_depth)
            function_depth = max(function_depth, callee.function_depth + 1)
            function_nodes += callee.own_nodes + callee.function_nodes
        for inner in (_measure(subgraph, measured) for subgraph in node.subgraphs):
            subgraph_depth = max(subgraph_depth, inner.subgraph_depth + 1)
            function_depth = max(function_depth, inner.function_depth)
            own_nodes += inner.own_nodes
            function_nodes += inner.function_nodes
    return _Nesting(subgraph_depth, function_depth, own_nodes, function_nodes)
