"""Putting one scope's nodes in an order in which they can run."""

from collections.abc import Iterable, Sequence

from onnx2jax.ir import Node
from onnx2jax.support.text import first_few


def in_order(nodes: Sequence[Node], inputs: Iterable[str]) -> tuple[Node, ...]:
    """Nodes that are in order already stay so. There is no recursion, as chains can be long."""
    producers = _producers(nodes, inputs)
    placed: dict[Node, None] = {}
    for last in nodes:
        # The nodes being visited, each waiting for the next, with what it has yet to look at.
        path = {last: iter(last.reads)}
        while path:
            for name in next(reversed(path.values())):
                if (producer := producers.get(name)) and producer not in placed:
                    if producer in path:
                        raise ValueError(_cycle(name, list(path)[list(path).index(producer) :]))
                    path[producer] = iter(producer.reads)
                    break
            else:
                placed[path.popitem()[0]] = None
    return tuple(placed)


def _producers(nodes: Sequence[Node], inputs: Iterable[str]) -> dict[str, Node | None]:
    producers: dict[str, Node | None] = {}
    produced = ((name, node) for node in nodes for name in node.outputs)
    for name, node in (*((name, None) for name in inputs), *produced):
        if name in producers:
            raise ValueError(f"{name!r} is defined twice, the second time by {node or 'an input'}")
        if name:
            producers[name] = node
    return producers


def _cycle(name: str, nodes: list[Node]) -> str:
    labels = first_few([node.label for node in nodes], 5)
    return f"it has a cycle, in which {name!r} depends on itself through the nodes {labels}"
