"""Finding patterns of nodes in one graph."""

from collections import Counter

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering.registry import lookup


def is_op(node: Node, op_type: str) -> bool:
    """Whether the node is this standard operator, and the user has not redefined it."""
    return node.operator == op_type and lookup(node).builtin


class Links:
    """Who makes each value of a graph, and how often it is read."""

    def __init__(self, graph: Graph) -> None:
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers = Counter(name for node in graph.nodes for name in node.reads)
        self.readers.update(graph.outputs)

    def producer(self, name: str, op_type: str) -> Node | None:
        node = self.producers.get(name)
        return node if node is not None and is_op(node, op_type) else None

    def sole_producer(self, name: str, op_type: str) -> Node | None:
        """The producer, provided that only one node reads the value."""
        return self.producer(name, op_type) if self.readers[name] == 1 else None
