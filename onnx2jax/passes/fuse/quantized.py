"""Layers that carry their quantised weights as the file has them."""

import numpy as np
from onnx import TensorProto

from onnx2jax.ir import Weight
from onnx2jax.passes.fuse.fake_quantization import grid_of
from onnx2jax.passes.fuse.layers import as_layer, products
from onnx2jax.passes.patterns import (
    ANY,
    NOTHING,
    Expression,
    Match,
    Matched,
    Rule,
    op,
    ours,
    rewrite,
)


def _as_weight(part: Matched) -> Weight | str:
    """Only a function of weights is computed once for all calls."""
    return part.name if part.known is None else Weight.stored(part.known, part.name)


def _is_symmetric(codes: Matched, zero: Matched) -> bool:
    """A lowering may not look: a stored trace serves all weights of one form."""
    stored = zero.module.constants.get(zero.name) if zero.name else 0
    value = stored.value if isinstance(stored, Weight) else stored
    return bool(np.all(value == (128 if codes.type.dtype == np.uint8 else 0)))


@rewrite
def dynamic_dense(x: Expression, w: Expression, scale: Expression) -> Rule:
    """Apart, the nodes would pass a gradient only through the scale of `x`."""
    codes = op.DynamicQuantizeLinear(x)
    sums = op.MatMulInteger(codes, w, codes.output(2))

    def dense(match: Match) -> Expression:
        parts = match[w], match[scale], match.value(match[sums].node.input(3))
        weight, *factors = map(_as_weight, parts)
        symmetric = _is_symmetric(parts[0], parts[2])
        return ours.Dense(x, weight, "", "", *factors, dynamic=True, symmetric=symmetric)

    return op.Cast(sums, to=TensorProto.FLOAT) * codes.output(1) * scale, dense


@rewrite
def quantized_layer(x: Expression, w: Expression, scale: Expression, zero: Expression) -> Rule:
    codes, step, offset = (part.where(lambda value: value.is_constant) for part in (w, scale, zero))
    real = op.DequantizeLinear(codes, step, NOTHING | offset, output_dtype=0)
    pattern = products(x, real)

    def layer(match: Match) -> Expression:
        match.require(match.module.options.precision != "bfloat16", "it multiplies in bfloat16")
        match.require(match[scale].type.dtype in (np.float32, np.float16), "its scale is no float")
        weights = {"w": w, "scale": scale, "zero": zero}
        given = {role: _as_weight(match[part]) for role, part in weights.items()}
        scaled = tuple(map(match[real].node.attribute, ("axis", "block_size")))
        return as_layer(match[pattern].node, **given, scaled=scaled)

    return pattern, layer


@rewrite
def integer_layer(x: Expression, scale: Expression) -> Rule:
    """Where the input lies on an 8-bit grid too, a kernel may multiply integers."""
    operands = x.where(_is_quantized), ANY, ANY, ANY, scale
    layer = ours.Dense(*operands, dynamic=False) | ours.Conv(*operands)

    def marked(match: Match) -> Expression:
        grid = grid_of(match[x].node, match)
        match.require(grid and match[scale].name, "its input and weight are not both 8-bit codes")
        node = match[layer].node
        symmetric = _is_symmetric(match.value(node.input(1)), match.value(node.input(5)))
        return as_layer(node, grid=grid, symmetric=symmetric)

    return layer, marked


def _is_quantized(value: Matched) -> bool:
    return value.name in value.graph.producers and value.node.is_op("onnx2jax.FakeQuantize")
