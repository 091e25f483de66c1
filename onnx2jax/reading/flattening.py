"""From nested scopes to one: functions inlined, names unique, and constants in a single table."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.ir import Graph, Limits, Node
from onnx2jax.reading.parsing import Function, Reference
from onnx2jax.reading.schemas import check_against_schema

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def flatten(
    graph: Graph, functions: Mapping[str, Function], limits: Limits
) -> tuple[Graph, dict[str, NDArray]]:
    """The main graph's values keep their names; those of subgraphs and functions give way."""
    _check_nesting(graph, functions, limits)
    flattener = _Flattener(functions)
    return flattener.graph(graph, _Scope(ChainMap({"": ""}))), flattener.constants


@dataclass(frozen=True)
class _Scope:
    #: From the file's names to the unique ones.
    names: ChainMap[str, str]
    #: The call that this scope lies in, with the function's defaults among its attributes.
    call: Node | None = None

    def renamed(self, names: Iterable[str], reader: object) -> tuple[str, ...]:
        try:
            return tuple(map(self.names.__getitem__, names))
        except KeyError as error:
            raise ValueError(
                f"{reader} needs the value {error.args[0]!r}, which no node, input or initializer "
                "defines"
            ) from None


@dataclass(frozen=True)
class _Flattener:
    functions: Mapping[str, Function]
    constants: dict[str, NDArray] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def graph(self, graph: Graph, outer: _Scope) -> Graph:
        names = self._fresh([*graph.inputs, *graph.producers])
        scope = replace(outer, names=outer.names.new_child(names))
        nodes = tuple(self._nodes(graph, scope))
        outputs = scope.renamed(graph.outputs, "a graph's output")
        if not all(outputs):
            raise ValueError("a graph has an output without a name")
        vectors = frozenset(scope.renamed(graph.vectors, graph))
        return Graph(scope.renamed(graph.inputs, graph), nodes, outputs, vectors, graph.declared)

    def _nodes(self, graph: Graph, scope: _Scope) -> Iterator[Node]:
        for node in (self._node(node, scope) for node in graph.nodes):
            if function := self.functions.get(node.operator):
                yield from self._inlined(node, function)
                continue
            check_against_schema(node)
            if node.operator == "Constant":
                value = _constant_value(node)
                self.constants.update((name, value) for name in node.outputs if name)
            else:
                yield node

    def _node(self, node: Node, scope: _Scope) -> Node:
        inputs = scope.renamed(node.inputs, node)
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        attributes = {}
        for key, value in node.attributes.items():
            if isinstance(value, Graph):
                attributes[key] = self.graph(value, scope)
            elif not isinstance(value, Reference):
                attributes[key] = value
            elif scope.call is None:
                raise ValueError(f"{node} refers to a function's attribute outside any function")
            elif value.name in scope.call.attributes:
                attributes[key] = scope.call.attributes[value.name]
        name = f"{scope.call.label}/{node.label}" if scope.call else node.name
        outputs = scope.renamed(node.outputs, node)
        if not (scope.call or node.subgraphs) and (inputs, outputs) == (node.inputs, node.outputs):
            return node
        return Node(node.op_type, inputs, outputs, attributes, name, node.domain, node.opset)

    def _inlined(self, call: Node, function: Function) -> Iterator[Node]:
        body = function.body
        call = replace(call, attributes={**function.defaults, **call.attributes})
        if call.subgraphs:
            raise ValueError(f"{call} passes a graph to a function, which onnx2jax cannot inline")
        if len(call.inputs) > len(body.inputs) or any(call.outputs[len(body.outputs) :]):
            raise ValueError(
                f"{call} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, but its "
                f"function has {len(body.inputs)} and {len(body.outputs)}"
            )
        wanted = [pair for pair in zip(body.outputs, call.outputs, strict=False) if pair[1]]
        names = dict.fromkeys(body.producers, "")
        names.update(pair for pair in wanted if pair[0] in names)
        names.update(self._fresh([name for name, given in names.items() if not given]))
        names.update(zip_longest(body.inputs, call.inputs, fillvalue=""))
        scope = _Scope(ChainMap(names | {"": ""}), call)
        yield from self._nodes(body, scope)
        for inner, outer in wanted:  # a function may return an input, or one value twice
            if (source := scope.renamed([inner], call)) != (outer,):
                yield Node("Identity", source, (outer,), name=call.label, sources=(call,))

    def _fresh(self, names: Iterable[str]) -> dict[str, str]:
        fresh = {}
        for name in filter(None, names):
            unique = name
            while unique in self._taken:
                unique = f"{unique}#{len(self._taken)}"
            self._taken.add(unique)
            fresh[name] = unique
        return fresh


def _constant_value(node: Node) -> NDArray:
    if len(node.attributes) == 1:
        [(key, value)] = node.attributes.items()
        if key in ("value", "sparse_value"):
            return np.asarray(value)
        if dtype := _CONSTANT_DTYPES.get(key.removeprefix("value_").removesuffix("s")):
            return np.array(value, dtype)
    raise ValueError(f"{node} must have exactly one value, but has {list(node.attributes)}")


class _Nesting(NamedTuple):
    subgraph_depth: int
    function_depth: int
    own_nodes: int
    function_nodes: int


def _check_nesting(graph: Graph, functions: Mapping[str, Function], limits: Limits) -> None:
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
