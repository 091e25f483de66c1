"""Building the tables of classical models once. Both passes add to the constants."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from onnx2jax.errors import LoadError
from onnx2jax.graph.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL, Weight
from onnx2jax.lowering.registry import lookup
from onnx2jax.ops._prepared import PREPARERS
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
        if len(names) == 1:  # a lone score stands for no or yes
            names = ("0", "1")
        positions = range(len(node.attributes["classlabels_strings"]))
        attributes[_INTEGER_LABELS[node.operator]] = tuple(positions)
        constants[table] = np.array(names, object)
        yield replace(node, outputs=(position, *scores), attributes=attributes)
        yield Node("Gather", (table, position), (label,), name=node.label, opset=13, original=node)

    return graph.rewritten(lambda graph: (x for node in graph.nodes for x in split(node))).pruned()


def build_tables(graph: Graph, constants: dict[str, Any]) -> Graph:
    """Replace each operator that is registered with `prepared` by its prepared function."""
    return graph.rewritten(lambda graph: (_prepared(node, constants) for node in graph.nodes))


def _prepared(node: Node, constants: dict[str, Any]) -> Node:
    prepare = PREPARERS.get(lookup(node).function)
    if prepare is None:
        return node
    try:
        function = prepare(**node.attributes)
    except (ValueError, LookupError, TypeError) as error:
        raise LoadError(f"{node} has attributes that cannot be used: {error}.") from error
    internal = replace(node, domain=INTERNAL, name=node.label, original=node)
    if not isinstance(function, Partial):
        return replace(internal, op_type="PreparedOnHost", attributes={"function": function})
    tables, structure = jax.tree.flatten(function)
    names = [f"{next(filter(None, node.outputs))}#table{index}" for index in range(len(tables))]
    constants.update(zip(names, map(Weight.stored, tables), strict=True))
    inputs = (*node.inputs, *names)
    return replace(internal, op_type="Prepared", inputs=inputs, attributes={"structure": structure})
