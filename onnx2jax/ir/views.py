"""The values of a graph that only rearrange a buffer, such as a decoder's cache."""

from collections.abc import Iterable
from typing import NamedTuple

from onnx2jax.ir import Graph, Node

_REARRANGING = "Cast", "Expand", "Identity", "Mul", "Reshape", "Squeeze", "Transpose", "Unsqueeze"


class View(NamedTuple):
    buffer: str
    #: They lead from the buffer to the value, each by its first input.
    nodes: tuple[Node, ...] = ()


def views_of(graph: Graph, buffers: Iterable[str]) -> dict[str, View]:
    """By name, the buffers themselves included."""
    views = {name: View(name) for name in buffers}
    for node in graph.nodes:
        if node.is_op(*_REARRANGING) and (view := views.get(node.inputs[0])):
            views.setdefault(node.outputs[0], View(view.buffer, (*view.nodes, node)))
    return views
