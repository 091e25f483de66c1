"""Marking a convolution that reads its past from a Concat, as those of a streaming model do.

Like one with causal padding, it then takes a kernel in which not even the rounding of a later input
reaches an earlier result.
"""

from onnx2jax.passes.fuse.layers import as_layer
from onnx2jax.passes.patterns import Expression, Match, Rule, op, ours, rewrite


@rewrite
def causal_layer(past: Expression, present: Expression) -> Rule:
    joined = op.Concat(past, present)
    layer = ours.Conv(joined | op.Transpose(joined))

    def marked(match: Match) -> Expression:
        conv, concat = match[layer].node, match[joined].node
        rank = match.value(conv.inputs[1]).type.rank or 0
        match.require(len(concat.inputs) == 2 and rank > 2, "it joins more than two parts")
        first = match.value(conv.inputs[0]).node
        order = range(rank) if first is concat else first.attribute("perm") or range(rank)[::-1]
        match.require(concat.attribute("axis") % rank in order[2:], "it joins no positions")
        return as_layer(conv, causal=True)

    return layer, marked
