"""Computing only the position that a Gather keeps, such as a classifier's first token."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL, Weight
from onnx2jax.lowering.registry import lookup
from onnx2jax.passes.matching import Links, is_op


def skip_unread_positions(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    def narrowed(graph: Graph) -> Iterator[Node]:
        links = Links(graph)
        changes: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            index = constants.get(node.inputs[1]) if is_op(node, "Gather") else None
            if isinstance(index, np.ndarray) and index.ndim == 0:
                layers = _layers_before(node, links, constants)
                if any(is_op(layer, "MatMul") for layer in layers):
                    changes |= {layer: [] for layer in layers}
                    changes[node] = _on_one_position(layers, node, constants)
        for node in graph.nodes:
            yield from changes.get(node, [node])

    return graph.rewritten(narrowed)


def _layers_before(gather: Node, links: Links, constants: Mapping[str, Any]) -> list[Node]:
    """The nodes that serve only this Gather and mix values only along the last axis, in order."""
    found = [gather]
    reads: Counter[str] = Counter()
    for reader in found:  # it grows, and a node joins only after all its readers
        for name in reader.reads:
            reads[name] += 1
            node = links.producers.get(name) if reads[name] == links.readers[name] else None
            if node and not any(node.outputs[1:]) and _is_rowwise(node, constants):
                found.append(node)
    return found[:0:-1]


def _is_rowwise(node: Node, constants: Mapping[str, Any]) -> bool:
    second = constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
    if is_op(node, "MatMul"):
        return isinstance(second, Weight) and second.ndim == 2
    if is_op(node, "LayerNormalization") or is_op(node, "RMSNormalization"):
        return bool(node.attributes.get("axis", -1) == -1)
    if is_op(node, "ReduceMean"):
        axes = second if isinstance(second, np.ndarray) else node.attributes.get("axes", ())
        return np.array_equal(axes, [-1]) and bool(node.attributes.get("keepdims", 1))
    return lookup(node).elementwise


def _on_one_position(layers: list[Node], gather: Node, constants: Mapping[str, Any]) -> list[Node]:
    inner = {"", *(layer.outputs[0] for layer in layers)}
    cut: dict[str, str] = {}

    def narrow(name: str) -> str:
        if name in inner or (name in constants and constants[name].ndim < 2):
            return name
        return cut.setdefault(name, f"{name}#for#{gather.outputs[0]}")

    nodes = []
    for layer in layers:
        rows = layer.inputs[:1] if is_op(layer, "MatMul") else layer.inputs
        nodes.append(replace(layer, inputs=(*map(narrow, rows), *layer.inputs[len(rows) :])))
    if all(name in constants for name in cut):  # the index would be hoisted, and go unchecked
        return [*layers, gather]
    (data, index), place = gather.inputs, f"{gather.outputs[0]}#index"
    axis, label = {"axis": gather.attributes.get("axis", 0)}, layers[0].label
    first = Node("OnePosition", (index, *cut), (place, *cut.values()), axis, label, INTERNAL)
    return [first, *nodes, replace(gather, inputs=(data, place))]
