"""Convolutions with few outputs, on CPU, over (N, ..., C). Each has its way to pack the kernel."""

from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels.conv import direct_on_cpu, for_kernel_gradient
from onnx2jax.kernels.window import Window


def by_cell(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, (0, 1), (-2, -1))


def shifted(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Multiply every position by every cell, and then add up the shifted planes."""
    planes = jnp.einsum("...i,toi->to...", x, lax.collapse(kernel, 0, -2))
    planes = lax.optimization_barrier(lax.collapse(planes, 1, 3))[..., None]
    taps = (window.tap(window.padded(planes[i]), cell) for i, cell in enumerate(window.cells))
    y = reduce(lax.add, taps)[..., 0]
    return jnp.moveaxis(y.reshape(kernel.shape[-2], x.shape[0], *y.shape[1:]), 0, -1)


def rows_as_outputs(w: jax.Array) -> jax.Array:
    return lax.collapse(w.transpose(3, 1, 2, 0), 2)[None]


def stacked(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve with each of the kernel's rows at once, and then add up the shifted results."""
    down = window.along(0)
    y = down.padded(lax.optimization_barrier(direct_on_cpu(x, kernel, window.along(1), groups)))
    return reduce(lax.add, map(down.tap, jnp.split(y, len(down.cells), axis=-1), down.cells))


def banded(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For the kernel's gradient: a banded kernel, whose outputs are those of a few neighbours.

    That gradient drops what is off the band. Anywhere else, those zeros would multiply a NaN.
    """
    *others, width = window.output_sizes(x.shape[1:-1])
    stride, outputs = window.strides[-1], kernel.shape[-1]
    # Positions that filled up the last few would bring zeros of their own.
    count = max(n for n in range(1, min(32 // outputs, 8) + 1) if width % n == 0)
    before, after = [(0, 0)] * (kernel.ndim - 3), [(0, 0)] * 2
    margins = ([*before, (i * stride, (count - 1 - i) * stride), *after] for i in range(count))
    bands = jnp.concatenate([jnp.pad(kernel, margin) for margin in margins], -1)
    wide = replace(window, shape=bands.shape[:-2], strides=(*window.strides[:-1], stride * count))
    return for_kernel_gradient(x, bands, wide, groups).reshape(x.shape[0], *others, width, outputs)
