"""Following values through a graph, and into and out of its subgraphs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from onnx2jax.ir.nodes import Node

#: From a value's name to that of a value which it may become.
Link: TypeAlias = tuple[str, str]
Filter: TypeAlias = Callable[[str], object]


class Dataflow:
    def __init__(self, links: Iterable[Link]) -> None:
        self._targets = defaultdict[str, list[str]](list)
        self._sources = defaultdict[str, list[str]](list)
        for source, target in filter(all, links):
            self._targets[source].append(target)
            self._sources[target].append(source)

    def downstream(self, names: Iterable[str], within: Filter = bool) -> list[str]:
        """These values and all that they may become, by way of those that pass the filter."""
        return _reached(names, self._targets, within)

    def upstream(self, names: Iterable[str], within: Filter = bool) -> list[str]:
        return _reached(names, self._sources, within)


def subgraph_links(node: Node) -> Iterator[Link]:
    """From the operands of If, Loop or Scan into its bodies, and from those to its results."""
    for body in node.subgraphs:
        results = body.outputs[1:] if node.op_type == "Loop" else body.outputs  # less the condition
        yield from zip(reversed(node.inputs), reversed(body.inputs), strict=False)
        yield from zip(results, node.outputs, strict=False)


def _reached(names: Iterable[str], links: Mapping[str, list[str]], within: Filter) -> list[str]:
    """The nearest come first."""
    found = [*filter(within, dict.fromkeys(names))]
    seen = set(found)
    for name in found:
        new = [x for x in dict.fromkeys(links.get(name, ())) if x not in seen and within(x)]
        found += new
        seen.update(new)
    return found
