"""Keeping XLA from fusing where that costs more than it saves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.lowering.registry import lookup

# XLA's compile time grows faster than the square of an elementwise chain's length.
_LONGEST_CHAIN = 50


def insert_barriers(graph: Graph) -> Graph:
    return graph.rewritten(_with_barriers)


def _with_barriers(graph: Graph) -> Iterator[Node]:
    readers = Counter(name for node in graph.nodes for name in node.reads)
    convolved = {node.inputs[0] for node in graph.nodes if node.op_type == "Conv"}
    lengths: dict[str, int] = {}
    for node in graph.nodes:
        entry, output = lookup(node), node.outputs[0]
        length = max((lengths.get(name, 0) for name in entry.value_reads(node)), default=0)
        # A convolution's input is stored anyway. Yet on CPU, XLA computes it afresh for a residual
        # connection, from the results of every earlier block.
        stored = output in convolved and readers[output] > 1
        if entry.elementwise and len(node.outputs) == 1 and (stored or length >= _LONGEST_CHAIN):
            held = (f"{output}#held",)
            yield replace(node, outputs=held)
            yield Node(
                "Barrier", held, node.outputs, {"cpu_only": stored}, f"{output}#barrier", INTERNAL
            )
            continue
        if entry.elementwise or entry.folds:  # reshapes and slices fuse too
            lengths.update(dict.fromkeys(node.outputs, length + entry.elementwise))
        yield node
