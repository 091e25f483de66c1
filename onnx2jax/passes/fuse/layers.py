"""Making the Dense and Conv nodes of `ops/fused/layers.py`.

They start as a bare product with a constant. The other passes of this folder fill in the rest.
"""

from typing import Any

from onnx2jax.ir import Node
from onnx2jax.passes.patterns import ANY, NOTHING, Expression, Rule, op, ours, rewrite

#: The inputs of both nodes, in order.
INPUTS = ("x", "w", "bias", "residual", "scale", "zero")


@rewrite
def layer(x: Expression, w: Expression) -> Rule:
    pattern = products(x, w.where(lambda value: value.is_constant))
    return pattern, lambda match: as_layer(match[pattern].node)


def products(x: Expression, w: Expression) -> Expression:
    """A pattern for the nodes that `as_layer` takes."""
    matrix = w.where(lambda value: value.type.rank == 2)
    row = ANY.where(lambda value: value.is_constant and value.type.rank == 1)
    gemm = op.Gemm(x, matrix, NOTHING | row, alpha=1, beta=1, transA=0)
    return op.MatMul(x, matrix) | gemm | op.Conv(x, w)


def open_layer(*inputs: Expression) -> Expression:
    """A pattern for a layer without steps, and with these inputs after the weight."""
    operands = (ANY, ANY, *inputs)
    return ours.Dense(*operands, steps=()) | ours.Conv(*operands, steps=())


def as_layer(node: Node, **changes: Any) -> Expression:
    """The node as a Dense or a Conv, with other values for some inputs and attributes."""
    attributes = dict(node.attributes)
    if node.is_op("Gemm"):
        attributes = {"transposed": bool(node.attribute("transB"))}
    inputs = [changes.pop(name, node.input(index)) for index, name in enumerate(INPUTS)]
    return (ours.Conv if node.op_type == "Conv" else ours.Dense)(*inputs, **attributes | changes)
