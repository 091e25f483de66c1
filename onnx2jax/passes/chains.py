"""Cutting long chains of elementwise nodes, which XLA fuses in worse than quadratic time."""

from collections.abc import Iterator
from dataclasses import replace

from onnx2jax.graph.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.lowering.registry import lookup

_LONGEST = 50


def cut_long_chains(graph: Graph) -> Graph:
    return graph.rewritten(_cut)


def _cut(graph: Graph) -> Iterator[Node]:
    lengths: dict[str, int] = {}
    for node in graph.nodes:
        entry = lookup(node)
        length = max((lengths.get(name, 0) for name in entry.value_reads(node)), default=0)
        if entry.elementwise and length >= _LONGEST and len(node.outputs) == 1:
            held = (f"{node.outputs[0]}#held",)
            yield replace(node, outputs=held)
            yield Node("Barrier", held, node.outputs, {}, node.label, INTERNAL)
            continue
        if entry.elementwise or entry.folds:  # reshapes and slices fuse too
            lengths.update(dict.fromkeys(node.outputs, length + entry.elementwise))
        yield node
