"""Padding and cropping. A channels-last input gives a channels-last output."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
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
from onnx2jax.ops.attributes import require
from onnx2jax.ops.tensor.slicing import cut


@lowering(
    "Pad",
    since=11,
    folds=True,
    host=True,
    raw=("data", "value"),
    static=("pads", "axes"),
    moves="merge",
    moved=("data", "value"),
)
def pad(
    ctx: Context,
    data: Tensor,
    pads: NDArray,
    value: Tensor | None = None,
    axes: NDArray | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = range(data.ndim) if axes is None else dims(axes)
    return _padded(ctx, data, chosen, dims(pads), mode, value)


@lowering("Pad", since=2, folds=True, raw=("data",), moves="merge")
def pad_2(
    ctx: Context, data: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _padded(ctx, data, range(data.ndim), pads, mode, np.array(value).astype(data.dtype))


@lowering("Pad", folds=True, raw=("data",), moves="merge")
def pad_1(
    ctx: Context,
    data: Tensor,
    *,
    paddings: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    return pad_2(ctx, data, pads=paddings, mode=mode, value=value)


@lowering("CenterCropPad", since=18, raw=("data",), static=("shape",), moves="merge")
def center_crop_pad(
    ctx: Context, data: Tensor, shape: NDArray, *, axes: Sequence[int] = ()
) -> Tensor:
    axes = axes or range(data.ndim)
    growths = [size - data.shape[axis] for axis, size in zip(axes, dims(shape), strict=True)]
    # An odd cell is added at the end, or taken from it.
    starts = [jax.core.max_dim(g, 0) // 2 - jax.core.max_dim(-g, 0) // 2 for g in growths]
    ends = [growth - start for growth, start in zip(growths, starts, strict=True)]
    return _padded(ctx, data, axes, starts + ends, "constant", None)


def _padded(
    ctx: Context,
    data: Tensor,
    axes: Sequence[int],
    pads: Sequence[int],
    mode: str,
    value: Tensor | None,
) -> Tensor:
    require("mode", mode, ("constant", "reflect", "edge", "wrap"))
    if len(pads) != 2 * len(axes):
        raise ValueError(f"it needs {2 * len(axes)} pads, two for each axis, but has {len(pads)}")
    layout, [x] = ctx.stored(data)
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis = layout.axis(normalize_axis(axis, x.ndim))
        if isinstance(size := x.shape[axis] + before + after, int) and size < 0:
            raise ValueError(f"pads of {before} and {after} remove more than {x.shape[axis]} cells")
        widths[axis] = (before, after)
    if all(width == (0, 0) for width in widths):
        return data
    if any(jax.export.is_symbolic_dim(size) for size in pads):
        x = ctx.array(x)
    added = [(jax.core.max_dim(a, 0), jax.core.max_dim(b, 0)) for a, b in widths]
    if is_known(x):
        ctx.reserve([size + sum(pair) for size, pair in zip(x.shape, added, strict=True)], x.dtype)
    if mode != "constant":  # as in onnxruntime, what is cropped is not copied
        return layout.wrap(namespace(x).pad(_cropped(x, widths), added, mode))
    if value is None or 0 in value.shape:
        value = np.array("" if dtypes.is_string(x) else 0, x.dtype)
    if is_known(x) and is_known(value):
        return _cropped(np.pad(x, added, constant_values=value.reshape(())), widths)
    x, fill = ctx.array(x), ctx.array(value).reshape(())
    return layout.wrap(lax.pad(x, fill.astype(x.dtype), [(a, b, 0) for a, b in widths]))


def _cropped(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    """Apply the negative widths."""
    for axis, (before, after) in enumerate(widths):
        stop = x.shape[axis] + jax.core.min_dim(after, 0)
        x = cut(x, axis, jax.core.max_dim(-before, 0), stop)
    return x
