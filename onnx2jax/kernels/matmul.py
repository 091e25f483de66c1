"""Matrix products."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import dtypes

_LANES = 16


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, with half-precision products summed in float32."""
    return wide_matmul(a, b).astype(a.dtype)


def wide_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in the dtype that it is summed in."""
    if a.dtype == jnp.bfloat16 and math.prod(a.shape[:-1]) == 1:
        # XLA on CPU would fuse an operand's producer in, and then multiply in bfloat16.
        a, b = map(lax.optimization_barrier, (a, b))
    return jnp.matmul(a, b, preferred_element_type=dtypes.accumulator(a.dtype))


def is_large(shape: tuple[int, ...], dtype: dtypes.DType) -> bool:
    """Whether a weight is best stored with a row for each output.

    XLA's CPU kernel repacks its right operand in every call. For a matrix that is not in the
    processor's cache, that is up to twice as fast from rows as from columns.
    """
    return dtype == jnp.float32 and isinstance(size := math.prod(shape), int) and size >= 1 << 17


def times_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x @ rows.T`."""
    return lax.dot_general(x, rows, (((x.ndim - 1,), (1,)), ((), ())))


def times_rows_on_cpu(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`times_rows`, with the weight on the left if repacking `x` in its place is faster."""
    count = math.prod(x.shape[:-1])
    few = 4 * _LANES if rows.size >= 1 << 19 else _LANES
    if isinstance(count, int) and 0 < count <= few:
        return _rows_times(x.reshape(count, -1), rows).reshape(*x.shape[:-1], len(rows))
    # A reduction that XLA fuses with the product, as in a softmax, repacks it for every few rows.
    y: jax.Array = lax.optimization_barrier(times_rows(x, rows))
    return y


def _rows_times(x: jax.Array, rows: jax.Array) -> jax.Array:
    count = len(x)
    y = times_rows(rows, jnp.pad(x, [(0, -count % _LANES), (0, 0)]) if count > _LANES else x)
    # Without the barrier, XLA folds the transpose back into the product.
    turned: jax.Array = lax.optimization_barrier(y).T
    return turned[:count]
