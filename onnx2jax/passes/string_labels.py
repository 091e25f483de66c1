"""Splitting string labels off classifiers. Adds the labels to the constants."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.passes.matching import is_op

_INTEGER_LABELS = {
    "ai.onnx.ml.LinearClassifier": "classlabels_ints",
    "ai.onnx.ml.SVMClassifier": "classlabels_ints",
    "ai.onnx.ml.TreeEnsembleClassifier": "classlabels_int64s",
}


def split_string_labels(graph: Graph, constants: dict[str, Any]) -> Graph:
    """A classifier gives a class's position, which XLA can hold, and a Gather names it."""

    def split(node: Node) -> Iterator[Node]:
        attributes = dict(node.attributes)
        names = attributes.pop("classlabels_strings", None)
        if not (names and node.operator in _INTEGER_LABELS and is_op(node, node.operator)):
            yield node
            return
        label, *scores = node.outputs
        position, table = f"{label or node.label}#position", f"{label or node.label}#names"
        attributes[_INTEGER_LABELS[node.operator]] = tuple(range(len(names)))
        if len(names) == 1:  # a lone score stands for no or yes
            names = ("0", "1")
        constants[table] = np.array(names, object)
        yield replace(node, outputs=(position, *scores), attributes=attributes)
        yield Node("Gather", (table, position), (label,), name=node.label, opset=13, original=node)

    return graph.rewritten(lambda graph: (x for node in graph.nodes for x in split(node))).pruned()
