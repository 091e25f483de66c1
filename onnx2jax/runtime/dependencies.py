"""Which of a graph's values depend on its inputs' values, as opposed to their shapes."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onnx2jax.ir import RNG_KEY, Graph
from onnx2jax.lowering import Weight

#: A source that no pinned input can settle: a weight, a random key or a loop's state.
OPAQUE = ""

_NONE: frozenset[str] = frozenset()


def value_sources(graph: Graph, constants: Mapping[str, Any]) -> dict[str, frozenset[str]]:
    """For each value, the inputs and captures whose values it depends on."""
    sources = {}
    for name in (*graph.captures, *graph.inputs):
        if name in graph.inputs or name not in constants:
            sources[name] = frozenset({OPAQUE if name == RNG_KEY else name})
        else:
            sources[name] = frozenset({OPAQUE}) if isinstance(constants[name], Weight) else _NONE
    for node in graph.walk():
        results = (name for subgraph in node.subgraphs for name in subgraph.outputs)
        read = (*node.inputs, *results) if node.subgraphs else node.value_reads
        merged = _NONE.union(*(sources.get(name, {OPAQUE}) for name in read if name))
        sources.update(dict.fromkeys(node.outputs, merged))
    return sources


def ancestors(graph: Graph, names: Iterable[str], within: Collection[str]) -> frozenset[str]:
    """Those of `names` that are `within`, and all values there that they are computed from."""
    found = {name for name in names if name in within}
    for node in reversed(list(graph.walk())):
        if not found.isdisjoint(node.outputs):
            results = (name for subgraph in node.subgraphs for name in subgraph.outputs)
            read = (*node.value_reads, *results)
            found.update(name for name in read if name in within)
    return frozenset(found)
