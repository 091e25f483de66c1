"""Matrix products."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels.matmul import matmul
from onnx2jax.lowering import Context, Tensor, lowering


@lowering("MatMul")
def mat_mul(a: jax.Array, b: jax.Array) -> jax.Array:
    return matmul(a, b)


@lowering("Gemm", raw=("b",))
def gemm(
    ctx: Context,
    a: jax.Array,
    b: Tensor,
    c: jax.Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> jax.Array:
    # On CPU, `x @ w.T` with few rows is up to 13 times slower than with w stored transposed.
    right = ctx.packed(jnp.transpose, b) if transB else ctx.array(b)
    y = jnp.matmul(a.T if transA else a, right, preferred_element_type=dtypes.accumulator(a.dtype))
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(jnp.broadcast_to(c, y.shape), beta)
    return y.astype(a.dtype)


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    # A whole factor keeps integers exact.
    return (
        x
        if factor == 1
        else x * (int(factor) if factor % 1 == 0 and abs(factor) < 2**31 else factor)
    )
