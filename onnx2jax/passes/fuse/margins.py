"""Merging a Pad with zeros into the convolution that follows, which then copies nothing."""

import numpy as np

from onnx2jax.passes.fuse.layers import as_layer
from onnx2jax.passes.patterns import Expression, Match, Rule, op, ours, rewrite


@rewrite
def margins(x: Expression) -> Rule:
    padded = op.Pad(x, mode="constant")
    layer = ours.Conv(padded)

    def merged(match: Match) -> Expression:
        pad, conv = match[padded].node, match[layer].node
        given, fill = (match.value(pad.input(index)).known for index in (1, 2))
        if pad.opset < 11:
            given, fill = np.array(pad.attribute("pads") or ()), np.array(pad.attribute("value"))
        is_zero = (fill is None and not pad.input(2)) or (fill is not None and not fill.any())
        match.require(is_zero and not pad.input(3), "it is not known to pad every axis with zeros")
        rank = match.value(conv.inputs[1]).type.rank or 0
        match.require(rank > 2 and np.asarray(given).shape == (2 * rank,), "its sizes are computed")
        added = np.asarray(given).reshape(2, rank)
        match.require(not added[:, :2].any() and added.min() >= 0, "it does not just add a margin")
        auto_pad = conv.attribute("auto_pad") or "NOTSET"
        match.require(auto_pad in ("NOTSET", "VALID"), "the convolution computes its own margins")
        own = (auto_pad == "NOTSET" and conv.attribute("pads")) or [0] * (2 * rank - 4)
        match.require(len(own) == 2 * rank - 4 and min(own) >= 0, "its own margins are odd")
        pads = tuple((added[:, 2:].ravel() + own).tolist())
        return as_layer(conv, x=x, pads=pads, auto_pad="NOTSET")

    return layer, merged
