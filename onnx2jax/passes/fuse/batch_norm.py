"""Folding BatchNormalization into the convolution before it.

The fold is itself made of nodes over weights, so it is computed once and gradients pass through it.
"""

import numpy as np

from onnx2jax.passes.fuse.layers import as_layer
from onnx2jax.passes.patterns import ANY, NOTHING, Expression, Match, Rule, op, ours, rewrite


@rewrite
def batch_norm(
    scale: Expression, shift: Expression, mean: Expression, variance: Expression
) -> Rule:
    conv = ours.Conv(ANY, ANY, ANY, NOTHING, NOTHING, steps=())
    norm = op.BatchNormalization(conv, scale, shift, mean, variance, training_mode=0, spatial=1)

    def folded(match: Match) -> Expression:
        node, epsilon = match[conv].node, match[norm].node.attribute("epsilon")
        operands = filter(None, (*node.inputs[1:], *match[norm].node.inputs[1:]))
        match.require(all(match.value(x).is_constant for x in operands), "its factors are computed")
        # A channel without variance has a gain of over 300, and float16 ends at 65504.
        is_narrow = match.value(node.inputs[1]).type.dtype == np.float16
        match.require(not is_narrow, "a float16 kernel may not hold its product with the gain")
        w = ours.FoldedKernel(node.inputs[1], scale, variance, epsilon=epsilon)
        bias = ours.FoldedBias(scale, variance, shift, mean, node.input(2), epsilon=epsilon)
        return as_layer(node, w=w, bias=op.CastLike(bias, node.inputs[1]))

    return norm, folded
