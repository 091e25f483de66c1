"""Multiplying by a matrix that may be a weight."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels.dense_kernels import Product
from onnx2jax.kernels.epilogue import Epilogue
from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.table import NATIVE_DENSE, PORTABLE_PRODUCT, PRODUCT
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.dispatch import run_kernel
from onnx2jax.ops.layers import run_layer


def product(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    *,
    transposed: bool = False,
    epilogue: Epilogue | None = None,
) -> jax.Array:
    """`x @ w`, or `x @ w.T`, in the dtype that it is summed in; and then the epilogue."""
    if isinstance(w, Weight) and w.recipe is jnp.matrix_transpose and w.ndim == 2:
        w, transposed = w.operands[0], not transposed  # as of a head that is tied to embeddings
    layer = Layer(
        x, w.shape, w.dtype, transposed, epilogue=epilogue or Epilogue(), extent=ctx.extent
    )
    return multiply(ctx, layer, w) if isinstance(w, Weight) else _plain(ctx, layer, w)


def multiply(ctx: Context, layer: Layer, w: Tensor) -> jax.Array:
    """The dense layer's result, with the weight as floats."""
    table = NATIVE_DENSE if w.ndim == 2 else ()
    return run_layer(ctx, layer, w, table=table, plain=_plain, back=_back)


def _plain(ctx: Context, layer: Layer, w: Tensor) -> jax.Array:
    job = Product(layer.x, w.shape, w.dtype, layer.transposed, isinstance(w, Weight))
    return layer.epilogue(run_kernel(ctx, PORTABLE_PRODUCT if ctx.presumed else PRODUCT, job, w))


def _back(ctx: Context, layer: Layer, w: Tensor, cotangent: jax.Array) -> jax.Array:
    return multiply(ctx, Layer(cotangent, w.shape, w.dtype, not layer.transposed), w)
