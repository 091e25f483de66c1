"""Multiplying by a matrix that may be a weight."""

import jax

from onnx2jax.kernels.dense_kernels import Product
from onnx2jax.kernels.epilogue import Epilogue
from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.table import NATIVE_DENSE, PRODUCT
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.dispatch import natively, run_kernel


def product(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    *,
    transposed: bool = False,
    epilogue: Epilogue | None = None,
) -> jax.Array:
    """`x @ w`, or `x @ w.T`, in the dtype that it is summed in; and then the epilogue."""
    finish, is_weight = epilogue or Epilogue(), isinstance(w, Weight)

    def plain(ctx: Context) -> jax.Array:
        job = Product(x, w.shape, w.dtype, transposed, is_weight)
        return finish(run_kernel(ctx, PRODUCT, job, w))

    if not is_weight or w.ndim != 2:
        return plain(ctx)
    layer = Layer(x, w.shape, w.dtype, transposed, epilogue=finish, extent=ctx.extent)
    return natively(ctx, NATIVE_DENSE, layer, w, plain=plain)
