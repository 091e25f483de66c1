"""Refusing, in one error, every node that has no lowering. Changes nothing."""

from collections import defaultdict

from onnx2jax.errors import UnsupportedOpError
from onnx2jax.ir import Graph, Node

_NCHWC = "com.microsoft.nchwc"


def check_supported(graph: Graph) -> None:
    if blocked := [node for node in graph.walk() if node.domain == _NCHWC and node.complaint]:
        raise UnsupportedOpError(
            f"onnxruntime optimised this file for one machine: its {_NCHWC} nodes "
            f"({_where(blocked)}) keep their weights in a layout for that machine's CPU. Load the "
            "original model, or export it again with SessionOptions.graph_optimization_level at "
            "ORT_ENABLE_EXTENDED or lower."
        )
    problems: dict[str, list[Node]] = defaultdict(list)
    for node in graph.walk():
        if reason := node.complaint:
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
