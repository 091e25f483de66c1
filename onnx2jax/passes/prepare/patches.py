"""Putting a node on the way of each tensor that a caller wants to change.

The node runs on the host between two programs, within whatever transformation the caller has
begun. So its function may close over traced values, and another function costs no compile.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax

from onnx2jax import dtypes
from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering.registry import make_node

#: The hidden input that holds the functions, by their tensors' names.
PATCHES = "<patches>"

Patches: TypeAlias = Mapping[str, Callable[[jax.Array], Any]]


def with_patches(module: Module, names: Collection[str]) -> Module:
    """It comes before the passes, so that none of them fuses such a tensor away."""
    graph = module.graph
    if not names or PATCHES in graph.inputs:
        return module
    # A node's result keeps its name, which may be an output's. An input or a constant cannot.
    computed = {name: f"{name}#unpatched" for name in names if name in graph.producers}
    given = {name: f"{name}#patched" for name in sorted(names) if name not in computed}

    def nodes() -> Iterator[Node]:
        yield from (_node(name, name, patched) for name, patched in given.items())
        for node in _reading(graph, given).nodes:
            outputs = tuple(computed.get(name, name) for name in node.outputs)
            yield replace(node, outputs=outputs, name=node.label)
            yield from (_node(x, computed[x], x) for x in node.outputs if x in computed)

    types = {new: module.type_of(name) for name, new in (computed | given).items()}
    outputs = tuple(given.get(name, name) for name in graph.outputs)
    graph = replace(graph, inputs=(*graph.inputs, PATCHES), nodes=tuple(nodes()), outputs=outputs)
    return replace(module, graph=graph, types={**module.types, **types})


def as_input(patches: Patches) -> dict[str, Any]:
    """The hidden input. A direct call turns 64-bit types on, but not for the caller's code."""

    def call(function: Callable[[jax.Array], Any], x64: bool, x: jax.Array) -> Any:
        with jax.enable_x64(x64 or x.dtype.itemsize > 4):
            return function(x)

    x64 = dtypes.x64_enabled()
    return (
        {PATCHES: {name: partial(call, f, x64) for name, f in patches.items()}} if patches else {}
    )


def _reading(graph: Graph, renamed: Mapping[str, str]) -> Graph:
    def new(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in names)

    inner = (node.with_subgraphs(partial(_reading, renamed=renamed)) for node in graph.nodes)
    nodes = tuple(replace(node, inputs=new(node.inputs)) for node in inner)
    return replace(graph, nodes=nodes, outputs=new(graph.outputs))


def _node(tensor: str, source: str, result: str) -> Node:
    node = make_node("onnx2jax.Patch", (source, PATCHES), (result,), {"tensor": tensor})
    return replace(node, name=tensor)
