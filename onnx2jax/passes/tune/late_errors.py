"""Letting a branch or a body that cannot be traced fail at run time, and only if it is reached.

That takes a callback to the host. So it is the last resort, for a condition that is traced.
"""

from dataclasses import replace

from onnx2jax.ir import Graph, Node


def with_late_errors(graph: Graph) -> Graph | None:
    """None if the graph has no node that this would change."""

    def marked(node: Node) -> Node:
        late = {**node.attributes, "fails_late": True}
        return replace(node, attributes=late) if _chooses(node) else node

    if not any(map(_chooses, graph.walk())):
        return None
    return graph.rewritten(lambda graph: map(marked, graph.nodes))


def _chooses(node: Node) -> bool:
    return node.is_op("If", "Loop")
