"""Cutting a graph into blocks, for a backward pass that keeps only what passes between them."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from onnx2jax.ir import Graph, Node


def blocks(graph: Graph) -> Iterator[Graph]:
    """Of n nodes, about sqrt(n) each: there the kept values and a block's own weigh the same.

    A block ends where the fewest values are in use, such as after a residual connection.
    """
    nodes = graph.nodes
    last_read = {name: place for place, node in enumerate(nodes) for name in node.reads}
    last_read |= dict.fromkeys(graph.outputs, len(nodes))
    counted, in_use = _data_flow(graph)
    work = list(accumulate((node in counted for node in nodes), initial=0))
    least, start = max(math.isqrt(work[-1]), 1), 0
    while start < len(nodes):
        stop = len(nodes)
        if work[-1] - work[start] >= 2 * least:
            first, last = (bisect_left(work, work[start] + n * least) for n in (1, 2))
            stop = min(range(first, last), key=in_use.__getitem__)
        results = (name for node in nodes[start:stop] for name in node.outputs)
        yield Graph((), nodes[start:stop], tuple(x for x in results if last_read.get(x, 0) >= stop))
        start = stop


def _data_flow(graph: Graph) -> tuple[set[Node], list[int]]:
    """The nodes that do more than shape arithmetic, and their results in use at each place."""
    made: dict[str, int] = {}
    spans: dict[str, int] = {}
    data, counted = set(graph.inputs), set()
    for place, node in enumerate(graph.nodes):
        spans.update((name, place) for name in node.value_reads if name in made)
        if not data.isdisjoint(node.value_reads):
            counted.add(node)
            data.update(node.outputs)
            made.update(dict.fromkeys(node.outputs, place))
    changes = [0] * (len(graph.nodes) + 1)
    for name, last in spans.items():
        changes[made[name] + 1] += 1
        changes[last + 1] -= 1
    return counted, list(accumulate(changes))
