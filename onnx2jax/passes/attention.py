"""Recognising attention that an exporter has spelled out, as softmax(q k * scale + bias) v."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.matching import Links, is_op


def fuse_attention(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    def fused(graph: Graph) -> Iterator[Node]:
        links = Links(graph)
        for node in graph.nodes:
            yield (is_op(node, "MatMul") and _attention(node, links, constants)) or node

    return graph.rewritten(fused)


def _attention(last: Node, links: Links, constants: Mapping[str, Any]) -> Node | None:
    cleared = _softmax_without_nan(last.inputs[0], links, constants)
    softmax = cleared or links.sole_producer(last.inputs[0], "Softmax")
    if softmax is None or last.inputs[1] in constants:
        return None
    if softmax.opset < 7:  # arithmetic then had other rules of broadcasting
        return None
    masked = links.sole_producer(softmax.inputs[0], "Add")
    orders = [masked.inputs, masked.inputs[::-1]] if masked else [(softmax.inputs[0], "")]
    for scores, bias in orders:
        divided = links.sole_producer(scores, "Div")
        scaled = divided or links.sole_producer(scores, "Mul")
        product, scale = scaled.inputs if scaled else (scores, "")
        if first := _product_of_variables(product, links, constants):
            attributes = {
                "divide": bool(divided),
                "axis": softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1),
                "flatten": softmax.opset < 13,
                "clear_nan": bool(cleared),
            }
            inputs = (*first.inputs, last.inputs[1], scale, bias)
            label = softmax.label
            return Node("SpelledAttention", inputs, last.outputs, attributes, label, INTERNAL)
    return None


def _product_of_variables(name: str, links: Links, constants: Container[str]) -> Node | None:
    node = links.sole_producer(name, "MatMul")
    return node if node and node.inputs[1] not in constants else None


def _softmax_without_nan(name: str, links: Links, constants: Mapping[str, Any]) -> Node | None:
    """The Softmax in `Where(IsNaN(p), 0, p)`, by which PyTorch clears rows that are all masked."""
    if (where := links.sole_producer(name, "Where")) is None:
        return None
    condition, fill, probabilities = where.inputs
    test, zero = links.sole_producer(condition, "IsNaN"), constants.get(fill)
    is_zero = isinstance(zero, np.ndarray) and zero.shape in ((), (1,)) and not zero.any()
    if is_zero and test and test.inputs[0] == probabilities and links.readers[probabilities] == 2:
        return links.producer(probabilities, "Softmax")
    return None
