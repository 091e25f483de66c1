"""The multiplications and additions in matrix products. Other work is not counted.

A count follows the operator's definition, whatever the kernel: masked scores count as any others.
"""

from collections.abc import Mapping
from typing import NamedTuple

from onnx2jax.ir import Graph, Node
from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.lowering.registry import find

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]


class Total(NamedTuple):
    flops: int
    #: False if there may be more: a product's shapes, or the passes of a loop, are unknown.
    complete: bool


def count_flops(node: Node, shapes: Shapes) -> int:
    """Zero if the node has no product, or its shapes are unknown. Subgraphs are left out."""
    return _own(node, shapes).flops


def total_flops(graph: Graph, shapes: Shapes) -> Total:
    """An If counts as its costlier branch, and a Loop as one pass."""
    parts = [part(node, shapes) for node in graph.nodes for part in (_own, _nested)]
    return Total(sum(part.flops for part in parts), all(part.complete for part in parts))


def _own(node: Node, shapes: Shapes) -> Total:
    rule = find(node, builtin=True).flops
    try:
        return Total(2 * rule(Shaped(node, shapes.__getitem__)) if rule else 0, True)
    except (LookupError, ValueError):  # a shape is unknown, or the node cannot run
        return Total(0, False)


def _nested(node: Node, shapes: Shapes) -> Total:
    totals = [total_flops(graph, shapes) for graph in node.subgraphs]
    if node.operator == "If":
        # A branch that these inputs rule out has no shapes.
        complete = node.outputs[0] in shapes and any(total.complete for total in totals)
        return Total(max(totals).flops, complete)
    flops, complete = sum(x.flops for x in totals), all(x.complete for x in totals)
    if node.operator == "Scan" and node.opset > 8 and node.inputs[-1] in shapes:
        axis = node.attributes.get("scan_input_axes", (0,))[-1]
        return Total(flops * shapes[node.inputs[-1]][axis], complete)
    return Total(flops, complete and not flops)
