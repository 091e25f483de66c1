"""Multiplying by a partly filled buffer."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.kernels.filled import FilledProduct
from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.table import FILLED_PRODUCT
from onnx2jax.lowering import Context
from onnx2jax.ops.dispatch import run_job

#: More rows for each head repay a copy of the buffer, and the kernels for whole matrices.
FEW_ROWS = 16


def times_filled(
    ctx: Context, length: Any, left: jax.Array, buffer: jax.Array, *, turned: bool
) -> jax.Array:
    """As `FilledProduct`, with any leading axes. Neighbouring heads of `left` may share one."""
    heads = math.prod(buffer.shape[:-2])
    rows = widened(left).reshape(heads, -1, left.shape[-1])
    job = FilledProduct(rows, buffer.reshape(-1, *buffer.shape[-2:]), jnp.asarray(length), turned)
    y = run_job(ctx, FILLED_PRODUCT, job)
    return y.reshape(*left.shape[:-1], -1).astype(left.dtype)
