"""The Dense and Conv nodes. Each computes `product(x, w) + bias`, and then takes its `steps`.

They start as a bare product with a constant. The other passes of this folder fill in the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.ir import Node
from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.native.quantized import IntegerLayer
from onnx2jax.lowering import INTERNAL, ChannelsLast, Context, Tensor, lowering
from onnx2jax.ops.contrib.integer_layers import dynamic_quantize_mat_mul
from onnx2jax.ops.math.products import product
from onnx2jax.ops.nn.conv import convolution_layer, convolve
from onnx2jax.ops.quantized import quantizing
from onnx2jax.ops.quantized.native import in_integers
from onnx2jax.passes.fuse.steps import epilogue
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
    grid: tuple[float, int] | None = None,
    symmetric: bool = False,
    steps: tuple[Node, ...] = (),
) -> jax.Array:
    """With `scale`, `w` holds codes. `x` then may lie on a `grid`, or be quantised if `dynamic`."""
    finish = epilogue(bias, residual, steps, x.dtype)

    def plain(ctx: Context) -> jax.Array:
        if dynamic and scale is not None:
            return finish(dynamic_quantize_mat_mul(ctx, x, w, ctx.array(scale), zero))
        real = _real_weight(ctx, w, scale, zero, scaled)
        return product(ctx, x, real, transposed=transposed, epilogue=finish)

    if scale is None or w.ndim != 2 or not (dynamic or grid):
        return plain(ctx)
    layer = Layer(x, w.shape, w.dtype, transposed, epilogue=finish, extent=ctx.extent)
    job = IntegerLayer(layer, grid, symmetric)
    return in_integers(ctx, job, (w, scale, zero), (-1, 0) if dynamic else scaled, plain)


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
    grid: tuple[float, int] | None = None,
    symmetric: bool = False,
    steps: tuple[Node, ...] = (),
    **attributes: Any,
) -> ChannelsLast:
    added = None if residual is None else ctx.channels_last(residual)
    layer = convolution_layer(ctx, x, w, epilogue(bias, added, steps), **attributes)

    def plain(ctx: Context) -> jax.Array:
        return convolve(ctx, layer, _real_weight(ctx, w, scale, zero, scaled))

    if scale is None or grid is None or ctx.options.conv != "auto":
        return ChannelsLast(plain(ctx))
    job = IntegerLayer(layer, grid, symmetric)
    return ChannelsLast(in_integers(ctx, job, (w, scale, zero), scaled, plain))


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
