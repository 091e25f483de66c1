"""Merging a constant that is added to a layer into it, as its bias."""

import numpy as np

from onnx2jax.passes.fuse.layers import as_layer, open_layer
from onnx2jax.passes.patterns import NOTHING, Expression, Match, Rule, op, rewrite


@rewrite
def bias(added: Expression) -> Rule:
    layer = open_layer(NOTHING, NOTHING)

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
