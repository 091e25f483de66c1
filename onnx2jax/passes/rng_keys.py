"""Giving each random node a key of its own, derived from one hidden graph input."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

from onnx2jax.dtypes import NDArray
from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.lowering.context import RNG_KEY
from onnx2jax.lowering.registry import lookup


def thread_rng_keys(graph: Graph, constants: Mapping[str, NDArray]) -> Graph:
    """The graph has the input `RNG_KEY` afterwards if, and only if, it draws random numbers."""
    indices = count()

    def keyed(graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            if not lookup(node).random:
                yield node
            elif _is_idle_dropout(node, constants):
                yield replace(node, inputs=("", *node.inputs))
            else:
                index = next(indices)
                key = f"{RNG_KEY}#{index}"
                attributes = {"index": index, "seed": node.attributes.get("seed")}
                yield Node("NodeKey", (RNG_KEY,), (key,), attributes, node.label, INTERNAL)
                yield replace(node, inputs=(key, *node.inputs))

    graph = graph.rewritten(keyed)
    return replace(graph, inputs=(*graph.inputs, RNG_KEY)) if RNG_KEY in graph.captures else graph


def _is_idle_dropout(node: Node, constants: Mapping[str, NDArray]) -> bool:
    if node.op_type != "Dropout":
        return False
    training = node.inputs[2] if len(node.inputs) > 2 else ""
    return not training or (training in constants and not constants[training].any())
