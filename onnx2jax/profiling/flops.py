"""The multiplications and additions in a node's matrix products. Other work is not counted."""

import math
from collections.abc import Mapping

from onnx2jax.graph.nodes import Node

Shapes = Mapping[str, tuple[int, ...]]


def count_flops(node: Node, shapes: Shapes) -> int:
    """Zero if the node has no product, or its shapes are unknown."""
    try:
        return 2 * _multiplications(node, shapes)
    except KeyError:
        return 0


def _multiplications(node: Node, shapes: Shapes) -> int:
    def operand(index: int) -> tuple[int, ...]:
        return shapes[node.inputs[index]]

    def results() -> int:
        return math.prod(shapes[node.outputs[0]])

    match node.op_type:
        case "Conv" | "ConvInteger" | "FusedConv":
            return results() * math.prod(operand(1)[1:])
        case "QLinearConv":
            return results() * math.prod(operand(3)[1:])
        case "ConvTranspose":
            return math.prod(operand(0)) * math.prod(operand(1)[1:])
        case "Gemm" | "FusedGemm" | "QGemm":
            return results() * operand(0)[0 if node.attributes.get("transA") else 1]
        case name if "MatMul" in name:
            return results() * operand(0)[-2 if node.attributes.get("transA") else -1]
        case "Attention" if node.domain != "com.microsoft":
            return (math.prod(operand(0)) + results()) * operand(1)[-2]
        case "RNN" | "GRU" | "LSTM":
            return math.prod(operand(0)[:2]) * (math.prod(operand(1)) + math.prod(operand(2)))
    return 0
