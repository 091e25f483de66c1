"""Ways to convolve. All take x as (N, ..., C), and the kernel as `channels_last` or `as_rows`."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels.matmul import matmul, times_rows_on_cpu
from onnx2jax.kernels.window import Window

Method: TypeAlias = Callable[[jax.Array, jax.Array, Window, int], jax.Array]


def direct(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    groups: int,
    input_dilation: tuple[int, ...] | None = None,
) -> jax.Array:
    """XLA's own convolution, which is the vendor's kernel on a GPU or TPU."""
    if any(jax.export.is_symbolic_dim(size) for pad in window.pads for size in pad):
        x, window = window.padded(x), window.unpadded  # XLA's own takes only constant padding
    spatial = range(x.ndim - 2)
    image = (0, x.ndim - 1, *(axis + 1 for axis in spatial))
    numbers = lax.ConvDimensionNumbers(image, (x.ndim - 1, x.ndim - 2, *spatial), image)
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.pads,
        lhs_dilation=input_dilation,
        rhs_dilation=window.dilations,
        dimension_numbers=numbers,
        feature_group_count=groups,
    )


def im2col(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Lay each patch out as a row, and multiply. For a 1x1 kernel nothing is copied."""
    *_, per_group, outputs = kernel.shape
    patches, cells = rows_of_patches(x, window), math.prod(window.shape)
    if groups == 1:
        return matmul(patches, kernel.reshape(patches.shape[-1], outputs))
    positions = patches.shape[:-1]
    patches = patches.reshape(*positions, cells, groups, per_group)
    grouped = kernel.reshape(cells, per_group, groups, outputs // groups)
    wide = dtypes.accumulator(x.dtype)
    y = jnp.einsum("...tgi,tigo->...go", patches, grouped, preferred_element_type=wide)
    return y.reshape(*positions, outputs).astype(x.dtype)


def rows_of_patches(x: jax.Array, window: Window) -> jax.Array:
    """(N, ..., cells * C)."""
    if window.is_unrolled:
        return jnp.concatenate(window.taps(window.padded(x)), axis=-1)
    return window.patches(x)


def depthwise(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Shifted multiply-adds, for one input channel per group."""
    outputs = kernel.shape[-1]
    if outputs != groups:
        x = jnp.repeat(x, outputs // groups, axis=-1)
    wide = dtypes.accumulator(x.dtype)
    # Without the barrier, XLA recomputes the previous layer's activation for every tap.
    taps = window.taps(lax.optimization_barrier(window.padded(x)))
    rows = kernel.reshape(len(taps), outputs).astype(wide)
    y = taps[0] * rows[0]
    for index in range(1, len(taps)):
        y += taps[index] * rows[index]
    return y.astype(x.dtype)


def channels_last(w: jax.Array) -> jax.Array:
    return w.transpose(*range(2, w.ndim), 1, 0)


def as_rows(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, 1, -1).reshape(len(w), -1)


def by_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    return times_rows_on_cpu(window.patches(x), rows)


def direct_from_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    return direct(x, rows.T.reshape(*window.shape, x.shape[-1], len(rows)), window, groups)
