"""Fusing the five nodes of a dynamically quantised MatMul.

Apart, they would pass a gradient only through the scale. The fused node passes it straight through.
"""

from collections.abc import Iterator
from itertools import permutations

from onnx import TensorProto

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.passes.matching import Links, is_op


def fuse_dynamic_products(graph: Graph) -> Graph:
    def fused(graph: Graph) -> Iterator[Node]:
        links = Links(graph)
        for node in graph.nodes:
            yield next(_fusions(node, links), node) if is_op(node, "Mul") else node

    return graph.rewritten(fused).pruned()


def _fusions(node: Node, links: Links) -> Iterator[Node]:
    """Matches `Cast(MatMulInteger(codes, b, zero, b_zero)) * (scale * b_scale)`."""
    for sums, factor in permutations(node.inputs):
        cast, scales = links.producer(sums, "Cast"), links.producer(factor, "Mul")
        if not cast or not scales or cast.attributes["to"] != TensorProto.FLOAT:
            continue
        product = links.producer(cast.inputs[0], "MatMulInteger")
        source = product and links.producer(product.inputs[0], "DynamicQuantizeLinear")
        if not product or not source or len(product.inputs) < 3:
            continue
        codes, b, zero, *b_zero = product.inputs
        for scale, b_scale in permutations(scales.inputs):
            if source.outputs == (codes, scale, zero):
                inputs = (source.inputs[0], b, b_scale, *b_zero)
                yield Node(
                    "DynamicQuantizeMatMul",
                    inputs,
                    node.outputs,
                    {},
                    product.label,
                    "com.microsoft",
                )
