"""Matrix products."""

import jax
import jax.numpy as jnp

from onnx2jax import dtypes

_BAND_ROWS = 32
_LEAST_WEIGHTS = 1 << 18  # a smaller matrix stays in the processor's cache
_MOST_PARTIAL_SUMS = 1 << 18


def matmul(a: jax.Array, b: jax.Array, platform: str | None = None) -> jax.Array:
    """`a @ b`, with half-precision products summed in float32."""
    return wide_matmul(a, b, platform).astype(a.dtype)


def wide_matmul(a: jax.Array, b: jax.Array, platform: str | None = None) -> jax.Array:
    """`a @ b` in the dtype that it is summed in. A known `platform` allows its own tactics."""
    if platform == "cpu" and _is_row_times_large_matrix(a, b):
        return _by_bands(a, b)
    return jnp.matmul(a, b, preferred_element_type=dtypes.accumulator(a.dtype))


def _is_row_times_large_matrix(a: jax.Array, b: jax.Array) -> bool:
    if b.ndim != 2 or a.shape[-1:] != b.shape[:1] or not a.dtype == b.dtype == jnp.float32:
        return False
    return a.size == len(b) and b.size >= _LEAST_WEIGHTS and len(b) % _BAND_ROWS == 0


def _by_bands(row: jax.Array, matrix: jax.Array) -> jax.Array:
    """One product for each band of the matrix's rows, then their sum.

    Decoding is bound by reading weights. On CPU a batched product reads each band in order and
    uses every core, and takes up to half the processor time of a plain one.
    """
    bands, columns = len(matrix) // _BAND_ROWS, matrix.shape[1]
    while bands * columns > _MOST_PARTIAL_SUMS and bands % 2 == 0:
        bands //= 2
    partial_sums = row.reshape(bands, 1, -1) @ matrix.reshape(bands, -1, columns)
    return partial_sums.sum(0).reshape(*row.shape[:-1], columns)
