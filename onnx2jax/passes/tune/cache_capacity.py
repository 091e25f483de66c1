"""Keeping GroupQueryAttention's `total_sequence_length` out of the compile cache's key."""

from collections.abc import Iterator

from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering import INTERNAL, lowering
from onnx2jax.lowering.registry import make_node
from onnx2jax.ops.contrib.group_query_attention import cache_capacity, group_query_attention

_PAST_KEY, _TOTAL = 3, 6

lowering("CacheCapacity", domain=INTERNAL, static=("total",), shape_only=("past",), host=True)(
    cache_capacity
)
lowering("GroupQueryAttention", domain=INTERNAL, shape_only=("total_sequence_length",))(
    group_query_attention
)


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
