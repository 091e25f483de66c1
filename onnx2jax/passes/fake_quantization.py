"""Fusing QuantizeLinear with each DequantizeLinear that reads it.

Integers carry no gradient, so the pair would give zeros. The fused node never leaves floats.
"""

from collections.abc import Iterator

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.matching import Links, is_op


def fuse_quantize_pairs(graph: Graph) -> Graph:
    def fused(graph: Graph) -> Iterator[Node]:
        links = Links(graph)
        for node in graph.nodes:
            prefix = node.operator.removesuffix("DequantizeLinear")
            if prefix in ("", "com.microsoft.") and is_op(node, node.operator):
                quantize = links.producer(node.inputs[0], f"{prefix}QuantizeLinear")
                yield _fake_quantize(quantize, node) if quantize else node
            else:
                yield node

    return graph.rewritten(fused).pruned()


def _fake_quantize(quantize: Node, dequantize: Node) -> Node:
    x, scale, zero, *_ = *quantize.inputs, ""
    return Node(
        "FakeQuantize",
        (x, scale, zero, *dequantize.inputs[1:]),
        dequantize.outputs,
        {"quantize": quantize.attributes, "dequantize": dequantize.attributes},
        dequantize.label,
        INTERNAL,
        quantize.opset,
    )
