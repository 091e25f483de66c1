"""Multiplying by a matrix that may be a weight."""

import jax

from onnx2jax.kernels.dense_kernels import Product
from onnx2jax.kernels.table import PRODUCT
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.dispatch import run_kernel


def product(ctx: Context, x: jax.Array, w: Tensor, *, transposed: bool = False) -> jax.Array:
    """`x @ w`, or `x @ w.T`, in the dtype that it is summed in."""
    job = Product(x, w.shape, w.dtype, transposed, isinstance(w, Weight))
    return run_kernel(ctx, PRODUCT, job, w)
