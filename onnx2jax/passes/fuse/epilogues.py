"""Merging what follows a layer into it: each rewrite here applies in turn."""

import math
from functools import reduce
from operator import or_

from onnx2jax.lowering.registry import make_node
from onnx2jax.passes.fuse.layers import as_layer, open_layer
from onnx2jax.passes.patterns import ANY, NOTHING, Expression, Match, Rule, op, rewrite

_ACTIVATIONS = (op.Relu, op.LeakyRelu, op.Elu, op.Clip, op.Gelu, op.Swish, op.HardSwish)
_GATES = (op.Sigmoid, op.HardSigmoid, op.Tanh)


@rewrite
def residual(added: Expression) -> Rule:
    layer = open_layer(ANY, NOTHING)

    def summed(match: Match) -> Expression:
        node, rank = match[layer].node, match[added].type.rank
        fits = node.op_type == "Dense" or (rank and rank == match[layer].type.rank)
        match.require(fits, "what is added is not known to have the layer's rank")
        return as_layer(node, residual=added)

    return layer + added.where(lambda value: not value.is_constant), summed


@rewrite
def activation() -> Rule:
    layer = open_layer()
    pattern: Expression = reduce(or_, (function(layer) for function in _ACTIVATIONS + _GATES))

    def activated(match: Match) -> Expression:
        node = match[pattern].node
        if node.is_op("Clip") and node.opset >= 11:
            bounds: dict[str, float | None] = {"min": -math.inf, "max": math.inf}
            for key, name in zip(bounds, node.inputs[1:], strict=False):
                bounds[key] = match.value(name).number if name else bounds[key]
            match.require(None not in bounds.values(), "its bounds are not constant floats")
            node = make_node("Clip", (), (), bounds, opset=6)
        return as_layer(match[layer].node, activation=node)

    return pattern, activated
