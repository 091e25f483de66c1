"""Giving nodes an upper bound on their result's size, and the model an output for each count."""

import operator
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.ir import Node, ValueSpec
from onnx2jax.lowering import INTERNAL
from onnx2jax.reading.loading import ModelFile

BOUNDABLE = ("Compress", "NonMaxSuppression", "NonZero", "Range", "TopK", "Unique")


def takes_bound(node: Node) -> bool:
    return node.operator in BOUNDABLE and "k" not in node.attributes


def apply_bounds(file: ModelFile, bounds: Mapping[str, int]) -> ModelFile:
    """`bounds` has a size for each node, by its name or by that of its first output."""
    if not bounds:
        return file
    sizes: dict[Node, int] = {}
    for name, size in bounds.items():
        if (node := _named(file, name)) in sizes:
            raise InputError(f"bounds names {node} twice. Give it one bound.")
        sizes[node] = _checked(name, size)
    graph = file.graph
    bounded = {node: _bounded(node, sizes[node]) for node in graph.nodes if node in sizes}
    counts = [node.outputs[0] for node in bounded.values()]
    taken = {*graph.inputs, *file.constants, *(x for node in graph.walk() for x in node.outputs)}
    if clash := taken.intersection(counts):
        raise InputError(f"a bound adds the output {min(clash)!r}, a name that the model has.")
    nodes = tuple(bounded.get(node, node) for node in graph.nodes)
    return replace(
        file,
        graph=replace(graph, nodes=nodes, outputs=(*graph.outputs, *counts)),
        outputs=(*file.outputs, *(ValueSpec(name, np.dtype(np.int64), ()) for name in counts)),
    )


def _named(file: ModelFile, name: str) -> Node:
    candidates = [node for node in file.graph.nodes if takes_bound(node)]
    found = [node for node in candidates if _first_output(node) == name]
    found = found or [node for node in candidates if name and node.name == name]
    if len(found) == 1:
        return found[0]
    if found:
        outputs = ", ".join(repr(_first_output(node)) for node in found)
        raise InputError(f"{len(found)} nodes are called {name!r}. Name an output: {outputs}.")
    listed = ", ".join(f"{node.label!r} ({node.op_type})" for node in candidates) or "none"
    raise InputError(
        f"bounds names {name!r}, which is not a node that can take a bound. Those are the "
        f"{', '.join(BOUNDABLE)} nodes outside subgraphs; this model has: {listed}."
    )


def _checked(name: str, size: int) -> int:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
        raise InputError(f"the bound for {name!r} must be a positive integer, but it is {size!r}.")
    return operator.index(size)


def _first_output(node: Node) -> str:
    return next(filter(None, node.outputs), node.label)


def _bounded(node: Node, size: int) -> Node:
    return replace(
        node,
        op_type="Bounded",
        domain=INTERNAL,
        name=node.label,
        sources=(node,),
        outputs=(f"{_first_output(node)}.count", *node.outputs),
        attributes={**node.attributes, "operator": node.op_type, "bound": size},
    )
