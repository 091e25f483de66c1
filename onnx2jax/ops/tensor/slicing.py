"""Cutting tensors apart and joining them. A channels-last input gives a channels-last output."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray
from onnx2jax.kernels import pieces
from onnx2jax.lowering import (
    Array,
    Context,
    Tensor,
    dims,
    is_known,
    lowering,
    namespace,
    normalize_axis,
)
from onnx2jax.lowering.values import to_jax
from onnx2jax.sizes.symbolic.sizes import (
    allow_empty,
    is_negative,
    require_at_least,
    require_equal,
    simplified,
)

_INT32_MAX = 2**31 - 1


@lowering("Concat", folds=True, raw=("tensors",), moves="merge")
def concat(ctx: Context, *tensors: Tensor, axis: int = 1) -> Tensor:
    filled = [tensor for tensor in tensors if not is_placeholder(tensor.shape, axis)] or tensors
    layout, stored = ctx.stored(*filled)
    axis = layout.axis(normalize_axis(axis, layout.rank))
    if len(stored) > 1:
        allow_empty(stored[0].shape[axis])
    return layout.wrap(joined(stored, axis))


def joined(arrays: list[Any], axis: int) -> Array:
    return np.concatenate(arrays, axis) if is_known(arrays) else pieces.joined(arrays, axis)


def split_up(x: Array, lengths: Sequence[int], axis: int) -> Sequence[Array]:
    is_fixed = all(isinstance(size, int) for size in (*lengths, x.shape[axis]))
    if len(lengths) > pieces.FEW and is_fixed and not is_known(x):
        return pieces.split(x, lengths, axis)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [cut(x, axis, start, stop) for start, stop in bounds]


def is_placeholder(shape: tuple[Any, ...], axis: int) -> bool:
    """Exporters join empty tensors whose other sizes are unknown, and onnxruntime skips them."""
    empty = [at for at, size in enumerate(shape) if isinstance(size, int) and size == 0]
    return len(shape) == len(empty) == 1 or (len(empty) > 1 and axis % len(shape) in empty)


@lowering("Split", since=13, folds=True, raw=("data",), static=("split",), moves="select")
def split(
    ctx: Context,
    data: Tensor,
    split: NDArray | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    if num_outputs not in (None, count := len(ctx.node.outputs)):
        raise ValueError(f"num_outputs is {num_outputs}, but it has {count} outputs")
    return split_1(ctx, data, split, axis=axis)


@lowering("Split", folds=True, raw=("data",), static=("sizes",), moves="select")
def split_1(
    ctx: Context,
    data: Tensor,
    sizes: NDArray | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, data.ndim)
    length, count = data.shape[axis], len(ctx.node.outputs)
    lengths = list(split) if sizes is None else dims(sizes)
    if not lengths:
        most = -(-length // count)
        lengths = [most] * (count - 1) + [length - most * (count - 1)]
    negative = any(isinstance(size, int) and size < 0 for size in lengths)
    if negative or len(lengths) != count or not require_equal(sum(lengths), length):
        raise ValueError(f"an axis of size {length} cannot make {count} parts of sizes {lengths}")
    layout, [stored] = ctx.stored(data)
    return tuple(map(layout.wrap, split_up(stored, lengths, layout.axis(axis))))


@lowering(
    "Slice",
    since=10,
    folds=True,
    host=True,
    raw=("data",),
    static=("starts", "ends", "axes", "steps"),
    moves="select",
)
def slice_axes(
    ctx: Context,
    data: Tensor,
    starts: NDArray,
    ends: NDArray,
    axes: NDArray | None = None,
    steps: NDArray | None = None,
) -> Tensor:
    chosen = range(starts.size) if axes is None else dims(axes)
    strides = [1] * starts.size if steps is None else dims(steps)
    return _sliced(ctx, data, chosen, dims(starts), dims(ends), strides)


@lowering("Slice", folds=True, raw=("data",), moves="select")
def slice_1(
    ctx: Context,
    data: Tensor,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] = (),
) -> Tensor:
    return _sliced(ctx, data, axes or range(len(starts)), starts, ends, [1] * len(starts))


def _sliced(ctx: Context, data: Tensor, *columns: Sequence[int]) -> Tensor:
    layout, [stored] = ctx.stored(data)
    for axis, start, end, step in zip(*columns, strict=True):
        axis = layout.axis(normalize_axis(axis, layout.rank))
        size = stored.shape[axis]
        if step == 0:
            raise ValueError("a step is zero")
        if step > 0:
            start, end = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        else:
            stored = namespace(stored).flip(stored, axis)
            start = size - 1 - _clamped(start, size, 0, size - 1)
            end = size - 1 - _clamped(end, size, -1, size - 1)
        stored = cut(stored, axis, start, simplified(jax.core.max_dim(start, end)), abs(step))
    return layout.wrap(stored)


def _clamped(index: int, size: int, low: int, high: int) -> Any:
    # A huge number means "to the end", but a symbolic size cannot be compared with it.
    if jax.export.is_symbolic_dim(size) and isinstance(index, int) and abs(index) >= _INT32_MAX:
        return high if index > 0 else low
    index += size if is_negative(index) else 0
    return simplified(jax.core.min_dim(simplified(jax.core.max_dim(index, low)), high))


def _longest_step(size: int) -> int:
    """One that leaves the axis at once, as any longer one does. XLA's arithmetic would overflow."""
    return max(size, 1) if isinstance(size, int) else _INT32_MAX


def cut(x: Array, axis: int, start: int, stop: int, step: int = 1) -> Array:
    if any(map(jax.export.is_symbolic_dim, (start, stop, x.shape[axis]))):
        # A slice has JAX prove its bounds, which it often cannot. Negative padding does not.
        require_at_least(length := simplified(stop - start), 0)
        x = to_jax(x) if is_known(x) else x
        edges = -start, start + length - x.shape[axis], 0
        x = lax.pad(x, x.dtype.type(0), [edges if i == axis else (0, 0, 0) for i in range(x.ndim)])
        start, stop = 0, length
    if is_known(x):
        return x[(slice(None),) * axis + (slice(start, stop, step),)]
    return lax.slice_in_dim(x, start, stop, min(step, _longest_step(x.shape[axis])), axis)
