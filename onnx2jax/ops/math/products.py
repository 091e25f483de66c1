"""Multiplying by a matrix that may be a weight."""

from functools import partial

import jax
import jax.numpy as jnp

from onnx2jax.kernels import matmul
from onnx2jax.lowering import Context, Tensor, Weight


def product(ctx: Context, x: jax.Array, w: Tensor, *, transposed: bool = False) -> jax.Array:
    """`x @ w`, or `x @ w.T`, in the dtype that it is summed in."""
    is_matrix = isinstance(w, Weight) and w.ndim == 2
    if not (is_matrix and x.ndim and x.dtype == w.dtype and matmul.is_large(w.shape, w.dtype)):
        matrix = ctx.packed(jnp.matrix_transpose, w) if transposed else ctx.array(w)
        return array_product(ctx, x, matrix)
    rows = ctx.array(w) if transposed else ctx.packed(jnp.matrix_transpose, w)
    return ctx.by_platform(
        cpu=lambda: matmul.times_rows_on_cpu(x, rows), other=lambda: matmul.times_rows(x, rows)
    )


def array_product(ctx: Context, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, in the dtype that it is summed in."""
    multiply = partial(matmul.wide_matmul, a, b)
    # The CPU's branch has its own precision. Only one row times a sizeable matrix gains by it.
    if a.shape[-2:-1] == (1,) and isinstance(b.size, int) and b.size >= 1 << 12:
        return ctx.by_platform(cpu=multiply, other=multiply)
    return multiply()
