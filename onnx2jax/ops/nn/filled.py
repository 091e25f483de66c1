"""Multiplying by a partly filled buffer, in the way that suits the platform."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.kernels import filled
from onnx2jax.kernels.kinks import straight_through
from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.table import NATIVE_FILLED
from onnx2jax.lowering import Context
from onnx2jax.ops.native import natively

#: More rows for each head repay a copy of the buffer, and the kernels for whole matrices.
FEW_ROWS = 16


def times_filled(
    ctx: Context, length: Any, left: jax.Array, buffer: jax.Array, *, turned: bool
) -> jax.Array:
    """As `filled.Product`, with any leading axes. Neighbouring heads of `left` may share one."""
    heads = math.prod(buffer.shape[:-2])
    rows = widened(left).reshape(heads, -1, left.shape[-1])
    job = filled.Product(rows, buffer.reshape(-1, *buffer.shape[-2:]), jnp.asarray(length), turned)
    y = natively(ctx, NATIVE_FILLED, job, plain=_plain)
    return y.reshape(*left.shape[:-1], -1).astype(left.dtype)


def _plain(ctx: Context, job: filled.Product) -> jax.Array:
    at_once = partial(filled.at_once, job)
    if job.buffer.shape[1] <= filled.BLOCK:
        return at_once()
    # An accelerator would wait for its host at each turn of the loop.
    return ctx.by_platform(
        cpu=lambda: straight_through(at_once(), filled.by_blocks(job)), other=at_once
    )
