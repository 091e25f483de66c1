"""Merging what follows a layer into it: a bias, then a residual, then an activation."""

import math
from functools import reduce
from operator import or_

import numpy as np

from onnx2jax.lowering.registry import make_node
from onnx2jax.passes.fuse.layers import as_layer
from onnx2jax.passes.patterns import ANY, NOTHING, Expression, Match, Rule, op, ours, rewrite

_ACTIVATIONS = (op.Relu, op.LeakyRelu, op.Elu, op.Clip, op.Gelu, op.Swish, op.HardSwish)
_GATES = (op.Sigmoid, op.HardSigmoid, op.Tanh)


def _layer(*inputs: Expression) -> Expression:
    """One without an activation, and with these inputs after the weight."""
    operands = (ANY, ANY, *inputs)
    return ours.Dense(*operands, activation=None) | ours.Conv(*operands, activation=None)


@rewrite
def bias(added: Expression) -> Rule:
    layer = _layer(NOTHING, NOTHING)

    def biased(match: Match) -> Expression:
        node, shape = match[layer].node, match[added].type.shape or ()
        w = match.module.type_of(node.inputs[1]).shape or (None,)
        if node.op_type == "Conv":
            wanted, rank = (w[0], *(1,) * (len(w) - 2)), len(w)
        else:
            wanted, rank = (
                (w[0 if node.attribute("transposed") else -1],),
                match[layer].type.rank or 1,
            )
        fits = len(shape) <= rank and shape == (1,) * (len(shape) - len(wanted)) + wanted
        match.require(fits, "what is added is not one value for each output")
        return as_layer(node, bias=op.Reshape(added, np.array([-1])) if shape[1:] else added)

    return layer + added.where(lambda value: value.is_constant), biased


@rewrite
def residual(added: Expression) -> Rule:
    layer = _layer(ANY, NOTHING)

    def summed(match: Match) -> Expression:
        node, rank = match[layer].node, match[added].type.rank
        fits = node.op_type == "Dense" or (rank and rank == match[layer].type.rank)
        match.require(fits, "what is added is not known to have the layer's rank")
        return as_layer(node, residual=added)

    return layer + added.where(lambda value: not value.is_constant), summed


@rewrite
def activation() -> Rule:
    layer = _layer()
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
