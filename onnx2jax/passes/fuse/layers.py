"""The Dense and Conv nodes. Each computes `activation(product(x, w) + bias + residual)`.

They start as a bare product with a constant. The other passes of this folder fill in the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.ir import Node
from onnx2jax.lowering import INTERNAL, ChannelsLast, Context, Tensor, lowering
from onnx2jax.ops.contrib.integer_layers import dynamic_quantize_mat_mul
from onnx2jax.ops.math.products import product
from onnx2jax.ops.nn.conv import convolution
from onnx2jax.ops.quantized import quantizing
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
    """A pattern for a layer without an activation, and with these inputs after the weight."""
    operands = (ANY, ANY, *inputs)
    return ours.Dense(*operands, activation=None) | ours.Conv(*operands, activation=None)


def as_layer(node: Node, **changes: Any) -> Expression:
    """The node as a Dense or a Conv, with other values for some inputs and attributes."""
    attributes = dict(node.attributes)
    if node.is_op("Gemm"):
        attributes = {"transposed": bool(node.attribute("transB"))}
    inputs = [changes.pop(name, node.input(index)) for index, name in enumerate(INPUTS)]
    return (ours.Conv if node.op_type == "Conv" else ours.Dense)(*inputs, **attributes | changes)


@lowering("Dense", domain=INTERNAL, raw=("w", "scale", "zero"))
def dense(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    transposed: bool = False,
    dynamic: bool = False,
    scaled: tuple[int, int] = (0, 0),
    activation: Node | None = None,
) -> jax.Array:
    """With `scale`, `w` holds codes. If `dynamic`, `x` is quantised too, in each call."""
    if dynamic and scale is not None:
        y = dynamic_quantize_mat_mul(ctx, x, w, ctx.array(scale), zero)
    else:
        y = product(ctx, x, _real_weight(ctx, w, scale, zero, scaled), transposed=transposed)
    return _finished((y if bias is None else y + bias).astype(x.dtype), residual, activation)


@lowering("Conv", domain=INTERNAL, raw=("x", "w", "residual", "scale", "zero"))
def conv(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    bias: jax.Array | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    scaled: tuple[int, int] = (0, 0),
    activation: Node | None = None,
    **window: Any,
) -> ChannelsLast:
    y = convolution(ctx, x, _real_weight(ctx, w, scale, zero, scaled), bias, **window).stored
    added = None if residual is None else ctx.channels_last(residual)
    return ChannelsLast(_finished(y, added, activation))


def _finished(y: jax.Array, residual: jax.Array | None, activation: Node | None) -> jax.Array:
    y = y if residual is None else y + residual
    return y if activation is None else activation.lowering.function(y, **activation.attributes)


def _real_weight(
    ctx: Context, w: Tensor, scale: Tensor | None, zero: Tensor | None, scaled: tuple[int, int]
) -> Tensor:
    """`scaled` is the axis that the scales lie along, and the size of their blocks."""
    if scale is None:
        return w
    operands = (w, scale) if zero is None else (w, scale, zero)
    if ctx.options.compact_weights:
        return _dequantized(*map(ctx.array, operands), scaled=scaled)
    return ctx.derived(_dequantized, *operands, scaled=scaled)


def _dequantized(codes: jax.Array, *factors: jax.Array, scaled: tuple[int, int]) -> jax.Array:
    aligned = (quantizing.along(values, codes.shape, *scaled) for values in factors)
    return jnp.asarray(quantizing.dequantized(codes, *aligned), factors[0].dtype)
