"""Immutable nodes and graphs.

Value names are unique across a model, subgraphs included. The empty name is an omitted input or
output. Constants live in one table beside the graph, so to a graph they are captured values.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnx2jax.ir.signature import ValueSpec


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    opset: int = 1
    #: The file's node that a pass made this one from. Errors speak of that one.
    original: "Node | None" = None
    #: Whether a Where or an Imputer may discard its results, whose NaNs must then not spread.
    discardable: bool = False

    @cached_property
    def subgraphs(self) -> tuple["Graph", ...]:
        return tuple(value for value in self.attributes.values() if isinstance(value, Graph))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that the node depends on, those that its subgraphs capture included."""
        captured = (name for graph in self.subgraphs for name in graph.captures)
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    @property
    def label(self) -> str:
        """The node's name; for an unnamed node, that of its first output."""
        return self.name or next(filter(None, self.outputs), self.op_type)

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def with_subgraphs(self, change: Callable[["Graph"], "Graph"]) -> "Node":
        if not self.subgraphs:
            return self
        attributes = {
            key: change(value) if isinstance(value, Graph) else value
            for key, value in self.attributes.items()
        }
        return replace(self, attributes=attributes)

    def __str__(self) -> str:
        if self.original is not None:
            return str(self.original)
        return f"node {self.label!r} ({self.operator}, opset {self.opset})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    #: The inputs that the file declares with one axis. A loop may take its counter as either.
    vectors: frozenset[str] = frozenset()
    #: A subgraph's outputs as the file declares them, for a loop that never runs it.
    declared: tuple[ValueSpec, ...] = ()

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The values that come from outside: from an enclosing graph, or from the constants."""
        defined = {"", *self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(used) if name not in defined)

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each after the nodes of its subgraphs."""
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.walk()
            yield node

    def rewritten(self, rewrite: Callable[["Graph"], Iterable[Node]]) -> "Graph":
        """A copy in which `rewrite` has chosen the nodes of each graph, innermost first."""
        nodes = (node.with_subgraphs(lambda g: g.rewritten(rewrite)) for node in self.nodes)
        graph = replace(self, nodes=tuple(nodes))
        return replace(graph, nodes=tuple(rewrite(graph)))

    def pruned(self) -> "Graph":
        """A copy without the nodes that no output depends on."""
        return self.rewritten(_live_nodes)


def _live_nodes(graph: Graph) -> list[Node]:
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.reads)
            kept.append(node)
    return kept[::-1]
