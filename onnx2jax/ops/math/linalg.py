"""Matrix products."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import Context, Tensor, lowering
from onnx2jax.ops.math.products import product
from onnx2jax.ops.tensor.indexing import check_bounds


@lowering("MatMul", raw=("b",), gradient="mixing")
def mat_mul(ctx: Context, a: jax.Array, b: Tensor) -> jax.Array:
    return product(ctx, a, b).astype(a.dtype)


@lowering("Gemm", raw=("b",), gradient="mixing")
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
    y = product(ctx, a.mT if transA and a.ndim > 1 else a, b, transposed=bool(transB))
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(jnp.broadcast_to(c, y.shape), beta)
    return y.astype(a.dtype)


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    if factor == 1:
        return x
    is_whole = factor % 1 == 0 and abs(factor) < 2**31
    return x * (int(factor) if is_whole else factor)  # a whole factor keeps integers exact


@lowering("GroupedMatMul", since=29)
def grouped_mat_mul(
    ctx: Context,
    x: jax.Array,
    weights: jax.Array,
    groups: jax.Array,
    bias: jax.Array | None = None,
    *,
    transB: int = 0,
) -> jax.Array:
    check_bounds(ctx, groups, weights.shape[0], from_end=False)
    matrix, wide = "nk" if transB else "kn", dtypes.accumulator(x.dtype)
    if isinstance(groups.size, int) and groups.size < weights.shape[0]:
        # With few tokens, as in decoding, most groups are never read.
        chosen = jnp.take(weights, groups, axis=0)
        y = jnp.einsum(f"mk,ms{matrix}->msn", x, chosen, preferred_element_type=wide)
    else:
        every = jnp.einsum(f"mk,g{matrix}->mgn", x, weights, preferred_element_type=wide)
        y = jnp.take_along_axis(every, groups[..., None], axis=1)
    return (y if bias is None else y + jnp.take(bias, groups, axis=0)).astype(x.dtype)


@lowering("Einsum", since=12, gradient="mixing")
def einsum(first: jax.Array, *rest: jax.Array, equation: str) -> jax.Array:
    wide = dtypes.accumulator(first.dtype)
    return jnp.einsum(equation, first, *rest, preferred_element_type=wide).astype(first.dtype)


@lowering("Det", since=11)
def det(x: jax.Array) -> jax.Array:
    result: jax.Array = jnp.linalg.det(widened(x))
    return result.astype(x.dtype)
