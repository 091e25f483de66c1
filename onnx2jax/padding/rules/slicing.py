"""Cutting tensors apart, joining them, and padding them as the model asks."""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.kernels import pieces
from onnx2jax.kernels.filled import written
from onnx2jax.lowering import normalize_axis
from onnx2jax.ops.tensor.slicing import is_placeholder
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.common import check_lengths, lengths_within, require_to_read
from onnx2jax.padding.values import Padded, Sized, replaced, same_shape
from onnx2jax.sizes.expressions import (
    LONGEST,
    Dim,
    Size,
    agree,
    capacity,
    fixed,
    larger,
    require,
    same,
    simplified,
    smaller,
    traced,
)

# Up to this many tensors whose sizes vary are written into their Concat one by one.
_MOST_WRITTEN = 16


@rule("Slice", "DynamicSlice")
def sliced(call: Call) -> Any:
    x = call.lifted(call["data"])
    starts, ends = _bounds(call, "starts"), _bounds(call, "ends")
    axes = call.axes("axes", x.ndim) or range(len(starts))
    steps = [max(min(fixed(step), LONGEST), -LONGEST) for step in call.dims("steps")] or [1] * len(
        starts
    )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(step != 0)
        size, back = x.shape[axis], int(step < 0)
        if isinstance(start, jax.Array) or isinstance(end, jax.Array):
            x = _between(call, x, axis, traced(start), traced(end), step)
            continue
        start = smaller(larger(start + size * (start < 0), 0), size - back)
        end = smaller(larger(end + size * (end < 0), -back), size - back)
        x = x.cut(axis, start, larger(-((start - end) // step), 0), step)
    return x


def _bounds(call: Call, name: str) -> list[Any]:
    if isinstance(given := call[name], jax.Array):
        return list(jnp.clip(given, -LONGEST, LONGEST).astype(np.int32).reshape(-1))
    return [smaller(larger(bound, -LONGEST), LONGEST) for bound in call.dims(name)]


def _between(call: Call, x: Padded, axis: int, start: Any, end: Any, step: int) -> Padded:
    """A slice whose ends the program computes. It is no longer than the axis."""
    size, back = traced(x.shape[axis]), int(step < 0)
    start = jnp.minimum(jnp.maximum(start + size * (start < 0), 0), size - back)
    end = jnp.minimum(jnp.maximum(end + size * (end < 0), -back), size - back)
    most = -(-x.data.shape[axis] // abs(step))
    count = call.env.count(jnp.maximum(-((start - end) // step), 0), most)
    return x.taken(axis, count, lambda places: start + places * step)


@rule("Split")
def split(call: Call) -> Any:
    x, count = call.lifted(call["data"]), len(call.node.outputs)
    require(call["num_outputs"] in (None, count))
    axis = normalize_axis(call["axis"], x.ndim)
    lengths = lengths_within(
        call, "sizes" if call["sizes"] is not None else "split", x.data.shape[axis]
    )
    return tuple(parts(x, axis, lengths, count))


def parts(x: Padded, axis: int, lengths: list[Dim], count: int) -> list[Padded]:
    """Without `lengths`, the parts are equal but for the last."""
    if not lengths:
        most = -(-x.shape[axis] // count)
        lengths = [most] * (count - 1) + [x.shape[axis] - most * (count - 1)]
    require(len(lengths) == count)
    same(sum(lengths), x.shape[axis])
    for length in lengths:
        require(length >= 0)
    if count > pieces.FEW and not any(isinstance(n, Size) for n in (*lengths, x.shape[axis])):
        stored = pieces.split(x.stored, lengths, x.layout.axis(axis))
        pairs = zip(stored, lengths, strict=True)
        return [Padded(x.with_stored(y).data, replaced(x.shape, axis, n)) for y, n in pairs]
    starts = itertools.accumulate(lengths, initial=0)
    return [x.cut(axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@rule("Concat")
def concat(call: Call) -> Any:
    given = [x for x in call.inputs if not is_placeholder(x.shape, call["axis"])] or call.inputs
    axis = normalize_axis(call["axis"], given[0].ndim)
    shape = reduce(same_shape, (replaced(x.shape, axis, 1) for x in given))
    tensors = [Padded.of(call.lifted(x).data, replaced(shape, axis, x.shape[axis])) for x in given]
    total = replaced(shape, axis, sum(x.shape[axis] for x in tensors))
    if not any(axis in x.padded_axes for x in tensors[:-1]):
        return Padded.of(call.run_on([x.data for x in tensors])[0], total)
    if len(tensors) > _MOST_WRITTEN:
        return _closed_up(call, tensors, axis, total)
    layout, stored = call.ctx.stored(*(x.data for x in tensors))
    at, start = layout.axis(axis), tensors[0].shape[axis]
    if len(stored) == 2 and stored[0].shape[at] == capacity(simplified(total[axis])):
        # It has room, as a decoder's cache does, so XLA can write in place.
        buffer, rows = map(jnp.asarray, stored)
        filled = written(buffer, rows, traced(start), at, fits=axis not in tensors[1].padded_axes)
        return Padded.of(layout.wrap(filled), total)  # type: ignore[arg-type]
    widths = [(0, sum(x.shape[at] for x in stored[1:]) * (i == at)) for i in range(len(shape))]
    joined = jnp.pad(stored[0], widths)
    for x, part in zip(tensors[1:], stored[1:], strict=True):  # each covers the last one's padding
        joined = lax.dynamic_update_slice_in_dim(joined, part, traced(start), at)
        start = start + x.shape[axis]
    return Padded.of(layout.wrap(joined), total)  # type: ignore[arg-type]


def _closed_up(call: Call, tensors: list[Padded], axis: int, shape: tuple[Dim, ...]) -> Padded:
    """Concat of many: join them with their padding, and then take it out."""
    [joined] = call.run_on([x.data for x in tensors])
    sizes = Sized.of([x.shape[axis] for x in tensors], [len(tensors)], np.int32)
    ends = jnp.cumsum(call.lifted(sizes).array)
    gaps = jnp.append(0, np.cumsum([x.data.shape[axis] for x in tensors]) - ends).astype(np.int32)
    return Padded(joined, replaced(shape, axis, joined.shape[axis])).taken(
        axis, shape[axis], lambda places: places + gaps[jnp.searchsorted(ends, places, "right")]
    )


@rule("Pad")
def pad(call: Call) -> Any:
    x, mode, fill = call.lifted(call["data"]), call["mode"], call["value"]
    require(mode == "constant" or mode in _SOURCES)
    axes = call.axes("axes", x.ndim) if call["axes"] is not None else range(x.ndim)
    pads = call.dims("pads") or call.dims("paddings")
    require(len(pads) == 2 * len(axes) == 2 * len({*axes}))
    if hasattr(fill, "shape"):
        fill = None if 0 in fill.shape else call.lifted(fill).array.reshape(())
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if agree(before, 0) and agree(after, 0):
            continue
        require(x.shape[axis] + before + after >= 0)
        if mode == "constant":
            x = with_margins(x, axis, before, after, 0 if fill is None else fill)
        else:
            x = _with_copies(x, axis, before, after, _SOURCES[mode])
    return x


@rule("CenterCropPad")
def center_crop_pad(call: Call) -> Any:
    x = call.lifted(call["data"])
    axes = call.axes("axes", x.ndim) or range(x.ndim)
    for axis, size in zip(axes, call.dims("shape"), strict=True):
        growth = size - x.shape[axis]
        before = larger(growth, 0) // 2 - larger(-growth, 0) // 2
        x = with_margins(x, axis, before, growth - before, 0)
    return x


def with_margins(x: Padded, axis: int, before: Dim, after: Dim, fill: Any) -> Padded:
    """Negative margins crop."""
    size, filler = x.shape[axis] + before + after, jnp.asarray(fill).astype(x.dtype)
    if isinstance(before := simplified(before), Size):
        # Fused into a dynamic slice of a wider array, a Resize in front takes 25 times as long.
        y = x.taken(axis, size, lambda places: places - traced(before))
        places = lax.iota(np.int32, y.data.shape[axis]) - traced(before)
        inside = (places >= 0) & (places < traced(x.shape[axis]))
        inside = lax.broadcast_in_dim(inside, y.stored.shape, [y.layout.axis(axis)])
        return y.with_stored(jnp.where(inside, y.stored, filler))

    def grown(stored: jax.Array, at: int) -> jax.Array:
        edges = before, capacity(size) - before - stored.shape[at], 0
        return lax.pad(stored, filler, replaced([(0, 0, 0)] * x.ndim, at, edges))

    return x.masked(filler, [axis]).along(axis, size, grown)


def _with_copies(x: Padded, axis: int, before: Dim, after: Dim, source: Callable[..., Any]) -> Any:
    first = larger(-before, 0)  # what is cropped is not copied
    kept = x.shape[axis] - first + smaller(after, 0)
    start, size = traced(larger(before, 0)), x.shape[axis] + before + after
    require_to_read(kept > 0, size)
    return x.taken(axis, size, lambda i: traced(first) + source(i - start, traced(kept)))


def _reflected(places: jax.Array, size: Any) -> jax.Array:
    period = jnp.maximum(2 * (size - 1), 1)
    return jnp.minimum(places % period, -places % period)


_SOURCES: dict[str, Callable[..., Any]] = {
    "edge": lambda places, size: jnp.clip(places, 0, size - 1),
    "wrap": lambda places, size: places % size,
    "reflect": _reflected,
}


@rule("ReverseSequence")
def reverse_sequence(call: Call) -> Any:
    same_shape(call["lengths"].shape, [call["x"].shape[call["batch_axis"]]])
    x, lengths = call.lifted(call["x"]), call.lifted(call["lengths"]).masked(0)
    check_lengths(call, lengths, x.shape[call["time_axis"]])
    return Padded.of(call.unchecked().run(x=x, lengths=lengths)[0], x.shape)
