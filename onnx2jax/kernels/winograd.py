"""Convolution by Winograd's minimal filtering, over (N, ..., C).

Along an axis, m outputs of a k-tap kernel take m + k - 1 multiplications in place of m * k, once
both operands are evaluated at that many points. The transforms work on one axis at a time, as
elementwise sums that XLA fuses with the layers around them.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray
from onnx2jax.kernels import matmul
from onnx2jax.kernels.window import Window

# Besides infinity. Small magnitudes keep the error low, and it multiplies across axes.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_MOST_POINTS = {1: 8, 2: 6}  # along each axis, by the number of axes that the kernel spans

# Costs as measured on CPU, in multiply-adds of a matrix product.
_READING_A_WEIGHT = 10
_REPACKING_A_WEIGHT = 40  # as the direct convolution does in each call
_TRANSFORMING_A_VALUE = 20  # along one axis
_LAUNCHING_THE_STEPS = 3_000_000
_CACHED_VALUES = 1 << 20  # past this many, transforming one costs twice as much


def tile_size(results: tuple[int, ...], kernel: tuple[int, ...], window: Window) -> int | None:
    """The m for this kernel, or None if it does not pay on CPU for outputs of these sizes."""
    outputs, inputs, *_ = kernel
    axes = _spanned(window.shape)
    if len(axes) not in _MOST_POINTS or {*window.strides, *window.dilations} != {1}:
        return None
    # The sizes have no say in m, so that they share one packed kernel. A larger m inflates that
    # more, and layers with many channels mostly have small maps, where reading it is the cost.
    tile = _MOST_POINTS[len(axes)] + 1 - max(window.shape)
    if len(axes) > 1:
        tile = min(
            tile, 4 if inputs * outputs < 1 << 16 else 3 if inputs * outputs < 1 << 17 else 2
        )
    if tile < 2:
        return None
    points = math.prod(tile + window.shape[axis] - 1 for axis in axes)
    count = math.prod(_tile_counts(results, axes, tile))
    values = points * count * (inputs + outputs)
    transforms = values * len(axes) * _TRANSFORMING_A_VALUE * (1 + (values > _CACHED_VALUES))
    products = points * inputs * outputs * (count + _READING_A_WEIGHT)
    reading = _READING_A_WEIGHT if _is_by_rows(*kernel) else _REPACKING_A_WEIGHT
    direct = math.prod(kernel) * (math.prod(results) + reading)
    return tile if products + transforms + _LAUNCHING_THE_STEPS < direct else None


def scratch(kernel: tuple[int, ...], tile: int) -> int:
    """The transformed inputs and outputs for each position."""
    outputs, inputs, *shape = kernel
    growth = math.prod((tile + shape[axis] - 1) / tile for axis in _spanned(shape))
    return math.ceil(growth * (inputs + outputs))


def pack(w: jax.Array, *, tile: int) -> jax.Array:
    """From (outputs, inputs, ...) to a matrix for each point."""
    transform: NDArray = np.ones((1, 1))
    for taps in (w.shape[2 + axis] for axis in _spanned(w.shape[2:])):
        transform = np.kron(transform, _evaluation(tile + taps - 1, taps))
    matrices = w if _is_by_rows(*w.shape[:2]) else w.swapaxes(0, 1)
    flat = matrices.reshape(-1, transform.shape[1])
    with jax.default_matmul_precision("highest"):
        packed = matmul.times_rows(jnp.asarray(transform.astype(np.float32)), flat)
    return packed.reshape(-1, *matrices.shape[:2])


@partial(jax.jit, static_argnums=(2, 3, 4), inline=True)  # equal layers are traced once
def convolve(x: jax.Array, packed: jax.Array, window: Window, groups: int, tile: int) -> jax.Array:
    axes, results = _spanned(window.shape), window.output_sizes(x.shape[1:-1])
    counts = _tile_counts(results, axes, tile)
    config = [
        (before, after + -size % tile * (axis in axes), 0)
        for axis, ((before, after), size) in enumerate(zip(window.pads, results, strict=True))
    ]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *config, (0, 0, 0)])
    spans = [tile + window.shape[axis] - 1 for axis in axes]
    # Without the barriers, XLA computes each step afresh for every term of the next one's sum.
    for done, (axis, span) in enumerate(zip(axes, spans, strict=True)):
        x, at, last = lax.optimization_barrier(x), done + 1 + axis, (counts[axis] - 1) * tile
        cells = [lax.slice_in_dim(x, i, i + last + 1, tile, at) for i in range(span)]
        x = _mixed(np.linalg.inv(_evaluation(span, span)).T, cells, done)
    y = _products(x.reshape(len(packed), -1, x.shape[-1]), packed)
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    for rest, (axis, span) in reversed(list(enumerate(zip(axes, spans, strict=True)))):
        y, at = lax.optimization_barrier(y), rest + 1 + axis
        y = _mixed(_evaluation(span, tile).T, jnp.unstack(y, axis=rest), at + 1)
        y = lax.slice_in_dim(lax.collapse(y, at, at + 2), 0, results[axis], axis=at)
    return y


def _products(points: jax.Array, packed: jax.Array) -> jax.Array:
    if not _is_by_rows(*packed.shape[1:]):
        return points @ packed
    if isinstance(points.shape[1], int) and points.shape[1] <= 32:  # see `times_rows_on_cpu`
        turned: jax.Array = lax.optimization_barrier(packed @ points.mT).mT
        return turned
    return points @ packed.mT


def _is_by_rows(*shape: int) -> bool:
    return matmul.is_large(shape, np.dtype(np.float32))


def _mixed(matrix: NDArray, terms: Sequence[jax.Array], axis: int) -> jax.Array:
    """A sum of the terms for each of the matrix's rows, along a new axis."""
    matrix = matrix.round(12).astype(np.float32)

    @jax.custom_jvp
    def at_once(*terms: jax.Array) -> jax.Array:
        shape = (*terms[0].shape[:axis], len(matrix), *terms[0].shape[axis:])
        others = [index for index in range(len(shape)) if index != axis]
        products = (
            lax.broadcast_in_dim(term, shape, others) * lax.broadcast_in_dim(column, shape, [axis])
            for term, column in zip(terms, matrix.T, strict=True)
        )
        return reduce(lax.add, products)

    def row_by_row(*terms: jax.Array) -> jax.Array:
        """Its gradient is five times as fast, since that stores no broadcast column."""
        rows = ([x * c for x, c in zip(terms, row, strict=True) if c] for row in matrix)
        return jnp.stack([reduce(lax.add, products) for products in rows], axis)

    at_once.defjvp(lambda terms, tangents: (at_once(*terms), row_by_row(*tangents)))
    return at_once(*terms)


def _spanned(shape: Sequence[int]) -> list[int]:
    return [axis for axis, taps in enumerate(shape) if taps > 1]


def _tile_counts(results: Sequence[int], axes: Sequence[int], tile: int) -> list[int]:
    return [-(-size // tile) if axis in axes else size for axis, size in enumerate(results)]


def _evaluation(points: int, coefficients: int) -> NDArray:
    """The matrix that evaluates a polynomial at so many points, the last of them infinity."""
    finite = np.vander(np.array(_POINTS[: points - 1], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])
