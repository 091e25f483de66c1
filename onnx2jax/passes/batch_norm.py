"""Folding BatchNormalization into the convolution before it.

The fold is itself a node over weights, so it is computed once and gradients pass through it.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.matching import Links, is_op


def fold_batch_norms(graph: Graph, constants: Container[str]) -> Graph:
    def folded(graph: Graph) -> Iterator[Node]:
        links = Links(graph)
        for node in graph.nodes:
            conv = links.sole_producer(node.inputs[0], "Conv") if _is_inference(node) else None
            if conv and all(name in constants for name in (*conv.inputs[1:], *node.inputs[1:])):
                yield from _fold(conv, node)
            else:
                yield node

    return graph.rewritten(folded)


def _is_inference(node: Node) -> bool:
    return (
        is_op(node, "BatchNormalization")
        and not any(node.outputs[1:])
        and not node.attributes.get("training_mode")
        and node.attributes.get("spatial", 1) == 1
    )


def _fold(conv: Node, norm: Node) -> tuple[Node, Node]:
    output = norm.outputs[0]
    weights = (f"{output}#kernel", f"{output}#bias")
    fold = Node(
        "FoldBatchNorm",
        (*norm.inputs[1:], *conv.inputs[1:]),
        weights,
        {"epsilon": norm.attributes.get("epsilon", 1e-5)},
        norm.label,
        INTERNAL,
    )
    return fold, replace(conv, inputs=(conv.inputs[0], *weights), outputs=(output,))
