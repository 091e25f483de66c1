"""Keeping GroupQueryAttention's `total_sequence_length` out of the compile cache's key."""

from collections.abc import Iterator

from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering.registry import make_node

_PAST_KEY, _TOTAL = 3, 6


def separate_cache_capacities(module: Module) -> Module:
    """The total only sizes the outputs, so a node of its own reduces it to that size."""
    return module.rewritten(_separated)


def _separated(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.is_op("com.microsoft.GroupQueryAttention") and node.input(_TOTAL):
            inputs = list(node.inputs)
            if node.attribute("sliding_window_cache") and node.input(_PAST_KEY):
                inputs[_TOTAL] = node.inputs[_PAST_KEY]  # the total sizes nothing
            else:
                inputs[_TOTAL] = rows = f"{node.outputs[0]} <capacity>"
                operands = (node.inputs[_TOTAL], node.inputs[_PAST_KEY])
                yield make_node("onnx2jax.CacheCapacity", operands, [rows], replacing=[node])
            operator = "onnx2jax.GroupQueryAttention"
            node = make_node(operator, inputs, node.outputs, node.attributes, replacing=[node])
        yield node
