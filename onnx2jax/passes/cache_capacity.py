"""Keeping GroupQueryAttention's `total_sequence_length` out of the compile cache's key."""

from collections.abc import Iterator
from dataclasses import replace

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.matching import is_op

_PAST_KEY, _TOTAL = 3, 6


def separate_cache_capacities(graph: Graph) -> Graph:
    """The total only sizes the outputs, so a node of its own reduces it to that size."""
    return graph.rewritten(_separated)


def _separated(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        has_total = len(node.inputs) > _TOTAL and node.inputs[_TOTAL]
        if has_total and is_op(node, "com.microsoft.GroupQueryAttention"):
            inputs = list(node.inputs)
            inputs[_TOTAL] = f"{node.outputs[0]} <capacity>"
            operands = (node.inputs[_TOTAL], node.inputs[_PAST_KEY])
            yield Node("CacheCapacity", operands, (inputs[_TOTAL],), {}, node.label, INTERNAL)
            node = replace(node, inputs=tuple(inputs), domain=INTERNAL)
        yield node
