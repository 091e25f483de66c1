"""Layers that carry their quantised weights as the file has them."""

import numpy as np
from onnx import TensorProto

from onnx2jax.ir import Weight
from onnx2jax.passes.fuse.layers import as_layer, products
from onnx2jax.passes.patterns import NOTHING, Expression, Match, Rule, op, ours, rewrite


@rewrite
def dynamic_dense(x: Expression, w: Expression, scale: Expression) -> Rule:
    """Apart, the nodes would pass a gradient only through the scale of `x`."""
    codes = op.DynamicQuantizeLinear(x)
    sums = op.MatMulInteger(codes, w, codes.output(2))

    def dense(match: Match) -> Expression:
        return ours.Dense(x, w, "", "", scale, match[sums].node.input(3), dynamic=True)

    return op.Cast(sums, to=TensorProto.FLOAT) * codes.output(1) * scale, dense


@rewrite
def quantized_layer(x: Expression, w: Expression, scale: Expression, zero: Expression) -> Rule:
    codes, step, offset = (part.where(lambda value: value.is_constant) for part in (w, scale, zero))
    real = op.DequantizeLinear(codes, step, NOTHING | offset, output_dtype=0)
    pattern = products(x, real)

    def layer(match: Match) -> Expression:
        match.require(match.module.options.precision != "bfloat16", "it multiplies in bfloat16")
        match.require(match[scale].type.dtype in (np.float32, np.float16), "its scale is no float")
        parts = {"w": match[w], "scale": match[scale], "zero": match[zero]}
        # Only a function of weights is computed once for all calls.
        weights = {
            role: part.name if part.known is None else Weight.stored(part.known, part.name)
            for role, part in parts.items()
        }
        scaled = tuple(map(match[real].node.attribute, ("axis", "block_size")))
        return as_layer(match[pattern].node, **weights, scaled=scaled)

    return pattern, layer
