"""Multiplying by a matrix that may be a weight."""

import jax
import jax.numpy as jnp

from onnx2jax.kernels import matmul
from onnx2jax.lowering import Context, Tensor, Weight


def product(ctx: Context, x: jax.Array, w: Tensor, *, transposed: bool = False) -> jax.Array:
    """`x @ w`, or `x @ w.T`, in the dtype that it is summed in."""
    is_matrix = isinstance(w, Weight) and w.ndim == 2
    if not (is_matrix and x.ndim and x.dtype == w.dtype and matmul.is_large(w.shape, w.dtype)):
        return matmul.wide_matmul(
            x, ctx.packed(jnp.matrix_transpose, w) if transposed else ctx.array(w)
        )
    rows = ctx.array(w) if transposed else ctx.packed(jnp.matrix_transpose, w)
    return ctx.by_platform(
        cpu=lambda: matmul.times_rows_on_cpu(x, rows), other=lambda: matmul.times_rows(x, rows)
    )
