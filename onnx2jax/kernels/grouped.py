"""Grouped convolutions on CPU, over (N, ..., C). Each has its way to pack the kernel."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.kernels import conv
from onnx2jax.kernels.window import Window

_BUNDLE = 32  # channels, from which on XLA's convolution runs at full speed


def by_lane(w: jax.Array, *, groups: int) -> jax.Array:
    """(cells, inputs, outputs, groups), where inputs and outputs are those of one group."""
    return _split(w, groups).transpose(3, 2, 1, 0)


def interleaved(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For narrow groups: shifted multiply-adds, with a group in each lane of a vector."""
    inputs = kernel.shape[1]
    lanes = x.reshape(*x.shape[:-1], groups, inputs).mT.reshape(x.shape)
    taps = window.taps(lax.optimization_barrier(window.padded(lanes)))
    terms = (
        tap[..., None, i * groups : (i + 1) * groups] * kernel[cell, i]
        for cell, tap in enumerate(taps)
        for i in range(inputs)
    )
    return lax.collapse(lax.optimization_barrier(reduce(lax.add, terms)).mT, -2)


def by_group(w: jax.Array, *, groups: int) -> jax.Array:
    """(groups, inputs, cells, outputs)."""
    return _split(w, groups).transpose(0, 2, 3, 1)


def batched(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """One product for each group with all its cells, and then a sum of shifted results."""
    padded = window.padded(x)
    parts = jnp.moveaxis(padded.reshape(*padded.shape[:-1], groups, kernel.shape[1]), -2, 0)
    products = lax.collapse(parts, 1, -1) @ lax.collapse(kernel, 2)
    products = products.reshape(groups * x.shape[0], *padded.shape[1:-1], *kernel.shape[2:])
    y = reduce(lax.add, (window.tap(products[..., i, :], c) for i, c in enumerate(window.cells)))
    return lax.collapse(jnp.moveaxis(y.reshape(groups, x.shape[0], *y.shape[1:]), 0, -2), -2)


def one_by_one(w: jax.Array, *, groups: int) -> jax.Array:
    """(groups, cells, inputs, outputs)."""
    return _split(w, groups).transpose(0, 3, 2, 1)


def separate(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For wide groups: a plain convolution for each."""
    kernels = kernel.reshape(groups, *window.shape, *kernel.shape[2:])
    parts = enumerate(jnp.split(x, groups, axis=-1))
    results = [conv.direct_on_cpu(part, kernels[i], window, 1) for i, part in parts]
    return jnp.concatenate(results, -1)


def in_a_loop(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For the image's gradient through many groups: `separate`, compiled once."""
    kernels = kernel.reshape(groups, *window.shape, *kernel.shape[2:])
    parts = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, kernel.shape[2]), -2, 0)
    y = lax.map(lambda pair: conv.direct_on_cpu(pair[0], pair[1], window, 1), (parts, kernels))
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)


def bundled(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For the kernel's gradient: `separate`, with several groups on each kernel's diagonal.

    That gradient drops what is off the diagonal. Anywhere else, those zeros would multiply a NaN.
    """
    _, cells, inputs, outputs = kernel.shape
    size = max(n for n in range(1, max(_BUNDLE // inputs, 1) + 1) if groups % n == 0)
    blocks = kernel.reshape(groups // size, size, cells, inputs, 1, outputs).swapaxes(1, 2)
    diagonal = jnp.where(np.eye(size, dtype=bool)[:, None, :, None], blocks, 0)
    wide = diagonal.reshape(groups // size, cells, size * inputs, size * outputs)
    return separate(x, wide, window, groups // size)


def by_patches(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For wide groups with a long kernel, on which XLA's convolution stalls: im2col for each."""
    parts = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, kernel.shape[2]), -2, 0)
    patches = window.patches(lax.collapse(parts, 0, 2))
    y = patches.reshape(
        groups, x.shape[0] * math.prod(patches.shape[1:-1]), patches.shape[-1]
    ) @ lax.collapse(kernel, 1, 3)
    return y.swapaxes(0, 1).reshape(x.shape[0], *patches.shape[1:-1], groups * kernel.shape[3])


def _split(w: jax.Array, groups: int) -> jax.Array:
    """(groups, outputs, inputs, cells)."""
    return w.reshape(groups, w.shape[0] // groups, w.shape[1], -1)
