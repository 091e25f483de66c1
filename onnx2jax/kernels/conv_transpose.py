"""Transposed convolution, before any cropping. Kernels come as (C, outputs / groups, ...)."""

import math

import jax
import jax.numpy as jnp

from onnx2jax.kernels import conv
from onnx2jax.kernels.window import Window


def pack_flipped(w: jax.Array, *, groups: int) -> jax.Array:
    """The kernel of the ordinary convolution that `by_dilation` runs."""
    channels, outputs, *shape = w.shape
    grouped = w.reshape(groups, channels // groups, outputs, *shape)
    kernel = grouped.transpose(*range(3, w.ndim + 1), 1, 0, 2)
    return jnp.flip(kernel, range(len(shape))).reshape(*shape, channels // groups, groups * outputs)


def by_dilation(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Put zeros between the inputs, and convolve. Only vendor kernels skip those zeros."""
    full = _full_window(window.shape, window.dilations)
    return conv.direct(x, kernel, full, groups, input_dilation=window.strides)


def pack_phases(w: jax.Array, *, groups: int, strides: tuple[int, ...]) -> jax.Array:
    """The kernel for `by_phases`: each offset within a stride becomes output channels."""
    channels, outputs, *shape = w.shape
    extra = [(0, -size % stride) for size, stride in zip(shape, strides, strict=True)]
    w = jnp.pad(w, [(0, 0), (0, 0), *extra])
    steps = [size // stride for size, stride in zip(w.shape[2:], strides, strict=True)]
    w = w.reshape(
        channels, outputs, *(n for pair in zip(steps, strides, strict=True) for n in pair)
    )
    w = w.transpose(0, *range(3, w.ndim, 2), 1, *range(2, w.ndim, 2))
    return pack_flipped(w.reshape(channels, math.prod(strides) * outputs, *steps), groups=groups)


def by_phases(
    x: jax.Array, kernel: jax.Array, window: Window, groups: int, method: conv.Method
) -> jax.Array:
    """One dense convolution, then depth to space. With stride equal to kernel, just a matmul."""
    rank = len(window.shape)
    y = method(x, kernel, _full_window(kernel.shape[:rank], (1,) * rank), groups)
    batch, *sizes, channels = y.shape
    outputs = channels // math.prod(window.strides)
    y = y.reshape(batch, *sizes, groups, *window.strides, outputs // groups)
    interleaved = (axis for i in range(rank) for axis in (1 + i, rank + 2 + i))
    y = y.transpose(0, *interleaved, rank + 1, y.ndim - 1)
    return y.reshape(batch, *(n * s for n, s in zip(sizes, window.strides, strict=True)), outputs)


def _full_window(shape: tuple[int, ...], dilations: tuple[int, ...]) -> Window:
    pads = tuple(((k - 1) * d, (k - 1) * d) for k, d in zip(shape, dilations, strict=True))
    return Window(shape, (1,) * len(shape), dilations, pads)
