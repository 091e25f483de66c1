"""Merging matrix products that share their input, such as attention's Q, K and V."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import Weight
from onnx2jax.passes.matching import is_op


def merge_sibling_products(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    """One wide product keeps a processor busier. The joined weight is hoisted afterwards."""

    def key(node: Node) -> tuple[Any, ...] | None:
        weight = constants.get(node.inputs[1]) if is_op(node, "MatMul") else None
        if isinstance(weight, Weight) and weight.ndim == 2:
            return node.inputs[0], weight.shape[0], weight.dtype
        return None

    def merged(graph: Graph) -> Iterator[Node]:
        families: dict[Any, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            families[key(node)].append(node)
        joined: dict[tuple[str, ...], str] = {}  # layers may share their weights
        for node in graph.nodes:
            family = families[shared] if (shared := key(node)) else [node]
            if len(family) == 1:
                yield node
            elif node is family[0]:
                weights, name = tuple(member.inputs[1] for member in family), node.outputs[0]
                if weights not in joined:
                    joined[weights] = f"{name}#weights"
                    yield _like(node, "Concat", weights, (joined[weights],), axis=1)
                sizes = tuple(constants[weight].shape[1] for weight in weights)
                outputs = tuple(member.outputs[0] for member in family)
                yield _like(node, "MatMul", (node.inputs[0], joined[weights]), (f"{name}#all",))
                yield Node(
                    "Split",
                    (f"{name}#all",),
                    outputs,
                    {"axis": -1, "split": sizes},
                    f"{name}#split",
                    opset=11,
                )

    return graph.rewritten(merged)


def _like(
    node: Node, op_type: str, inputs: tuple[str, ...], outputs: tuple[str, ...], **attributes: Any
) -> Node:
    return Node(op_type, inputs, outputs, attributes, node.label, opset=node.opset, original=node)
