"""Building the tables of classical models once. Adds them to the constants."""

from dataclasses import replace
from typing import Any

import jax
from jax.tree_util import Partial

from onnx2jax.errors import LoadError
from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL, Weight
from onnx2jax.lowering.registry import lookup
from onnx2jax.ops.ml.prepared import PREPARERS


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
