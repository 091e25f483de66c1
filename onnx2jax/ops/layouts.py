"""Transposes at the edges of a program, where XLA has nothing to fuse them with or to cancel."""

from collections.abc import Sequence

import jax

from onnx2jax.kernels.native.transposing import Transposition
from onnx2jax.kernels.table import TRANSPOSE
from onnx2jax.lowering import ChannelsLast, Context, Tensor, Value
from onnx2jax.ops.dispatch import run_job


def transposed(ctx: Context, x: jax.Array, order: Sequence[int]) -> jax.Array:
    return run_job(ctx, TRANSPOSE, Transposition(x, tuple(order)))


def image_of(ctx: Context, x: Tensor) -> jax.Array:
    """As `ctx.channels_last`."""
    if ctx.native and isinstance(x, jax.Array) and ctx.is_argument(x):
        return transposed(ctx, x, (0, *range(2, x.ndim), 1))
    return ctx.channels_last(x)


def as_result(ctx: Context, y: Value) -> Value:
    """As `ctx.array`, for a program's output."""
    if ctx.native and isinstance(y, ChannelsLast):
        return transposed(ctx, y.stored, (0, y.ndim - 1, *range(1, y.ndim - 1)))
    return ctx.array(y)
