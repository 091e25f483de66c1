"""Changes to a decoder's graph that suit it to a padded cache. Each returns a new graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnx2jax.ir import Graph, Node
from onnx2jax.lowering.registry import make_node

_REARRANGING = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}


def taking_branch(graph: Graph, flag: str, value: bool) -> Graph:
    """With each If on the flag replaced by one branch, where other rewrites can reach it."""

    def nodes() -> Iterator[Node]:
        for node in graph.nodes:
            if node.operator == "If" and node.inputs == (flag,):
                branch = node.attributes["then_branch" if value else "else_branch"]
                yield from branch.nodes
                for source, name in zip(branch.outputs, node.outputs, strict=True):
                    yield make_node("Identity", (source,), (name,), replacing=[node])
            else:
                yield node

    return replace(graph, nodes=tuple(nodes()))


def narrowing_logits(graph: Graph, constants: Mapping[str, Any], lengths: str) -> tuple[Graph, str]:
    """With the last tokens picked ahead of the output layer if possible, and the logits' name.

    For every token of a long prompt, logits take more memory than all else together.
    """
    producers = graph.producers
    head: list[Node] = []
    name = "logits"
    while (node := producers.get(name)) and _is_per_token(node, constants):
        head.insert(0, node)
        name = node.inputs[0]
    added = [make_node("onnx2jax.LastToken", (name, lengths), (f"{name} <last>",))]
    for node in head:
        inputs = (added[-1].outputs[0], *node.inputs[1:])
        added.append(replace(node, inputs=inputs, outputs=(f"{node.outputs[0]} <selected>",)))
    return replace(graph, nodes=(*graph.nodes, *added)), added[-1].outputs[0]


def _is_per_token(node: Node, constants: Mapping[str, Any]) -> bool:
    others = [name for name in node.inputs[1:] if name]
    if len(node.outputs) != 1 or not all(name in constants for name in others):
        return False
    rank = max((constants[name].ndim for name in others), default=0)
    if node.op_type in ("Add", "Cast", "Div", "Identity", "Mul", "Tanh"):
        return rank <= 1
    return node.op_type in ("MatMulNBits", "MatMulBnb4") or (
        node.is_op("onnx2jax.Dense") and rank == 2
    )


def with_positions(graph: Graph, constants: Mapping[str, Any], positions: str) -> Graph:
    """With `positions` as the index of each table that the graph looks up by a Range.

    Older exports count positions from the size of the past, which padding makes wrong.
    """
    producers = graph.producers

    def origin(name: str) -> str:
        while (node := producers.get(name)) and node.operator in _REARRANGING:
            name = node.inputs[0]
        return name

    def rewritten(node: Node) -> Node:
        if node.operator != "Gather" or node.attributes.get("axis", 0) != 0:
            return node
        table, indices = map(origin, node.inputs)
        counter = producers.get(indices)
        is_count = counter and counter.operator == "Range" and counter.inputs[0] not in constants
        if table in constants and is_count:
            return replace(node, inputs=(node.inputs[0], positions))
        return node

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))
