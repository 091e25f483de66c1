"""Refusing, in one error, every node that has no lowering. Changes nothing."""

from collections import defaultdict

import onnx2jax.ops  # noqa: F401  (fills the registry)
from onnx2jax.errors import UnsupportedOpError
from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import registry

_NCHWC = "com.microsoft.nchwc"


def complaint(node: Node) -> str | None:
    """Why the node cannot be run, if so, to follow its operator's name."""
    entry = registry.find(node)
    return "has no lowering" if entry is None else entry.complaint(node)


def check_supported(graph: Graph) -> None:
    if blocked := [node for node in graph.walk() if node.domain == _NCHWC and complaint(node)]:
        raise UnsupportedOpError(
            f"onnxruntime optimised this file for one machine: its {_NCHWC} nodes "
            f"({_where(blocked)}) keep their weights in a layout for that machine's CPU. Load the "
            "original model, or export it again with SessionOptions.graph_optimization_level at "
            "ORT_ENABLE_EXTENDED or lower."
        )
    problems: dict[str, list[Node]] = defaultdict(list)
    for node in graph.walk():
        if reason := complaint(node):
            problems[f"{node.operator} (opset {node.opset}) {reason}"].append(node)
    if not problems:
        return
    lines = "".join(f"\n  {problem}: {_where(nodes)}" for problem, nodes in problems.items())
    example = next(iter(problems.values()))[0]
    raise UnsupportedOpError(
        f"the model has nodes that onnx2jax cannot run:{lines}\n"
        "Export it without them, or implement each in JAX before loading, with "
        f"@onnx2jax.register_op({example.op_type!r}, domain={example.domain!r})."
    )


def _where(nodes: list[Node]) -> str:
    more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
    return f"node {nodes[0].label!r}{more}"
