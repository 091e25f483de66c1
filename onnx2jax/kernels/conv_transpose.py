"""Transposed convolution, before any cropping. Kernels come as (C, outputs / groups, ...)."""

import math

import jax
import jax.numpy as jnp

from onnx2jax.kernels.window import Window


def flipped(w: jax.Array, *, groups: int) -> jax.Array:
    """The kernel of the equivalent ordinary convolution, as (outputs, C / groups, ...)."""
    channels, outputs, *shape = w.shape
    grouped = w.reshape(groups, channels // groups, outputs, *shape).swapaxes(1, 2)
    return jnp.flip(grouped.reshape(groups * outputs, channels // groups, *shape), range(2, w.ndim))


def full_window(shape: tuple[int, ...], dilations: tuple[int, ...]) -> Window:
    """The window that reaches every position that the input touches."""
    pads = tuple(((k - 1) * d, (k - 1) * d) for k, d in zip(shape, dilations, strict=True))
    return Window(shape, (1,) * len(shape), dilations, pads)


def phases(w: jax.Array, *, groups: int, strides: tuple[int, ...]) -> jax.Array:
    """A dense kernel in which each offset within a stride has output channels of its own.

    Convolving with it and then calling `interleaved` multiplies no zeros. With a stride equal to
    the kernel's size, that is just a matrix product.
    """
    channels, outputs, *shape = w.shape
    extra = [(0, -size % stride) for size, stride in zip(shape, strides, strict=True)]
    w = jnp.pad(w, [(0, 0), (0, 0), *extra])
    steps = [size // stride for size, stride in zip(w.shape[2:], strides, strict=True)]
    w = w.reshape(
        channels, outputs, *(n for pair in zip(steps, strides, strict=True) for n in pair)
    )
    w = w.transpose(0, *range(3, w.ndim, 2), 1, *range(2, w.ndim, 2))
    return flipped(w.reshape(channels, math.prod(strides) * outputs, *steps), groups=groups)


def interleaved(y: jax.Array, strides: tuple[int, ...], groups: int) -> jax.Array:
    """Move the phases out of the channels and into space."""
    batch, *sizes, channels = y.shape
    rank, outputs = len(strides), channels // math.prod(strides)
    y = y.reshape(batch, *sizes, groups, *strides, outputs // groups)
    pairs = (axis for i in range(rank) for axis in (1 + i, rank + 2 + i))
    y = y.transpose(0, *pairs, rank + 1, y.ndim - 1)
    return y.reshape(batch, *(n * s for n, s in zip(sizes, strides, strict=True)), outputs)
