"""Convolutions and pools. The padding is made to look like the margin that they add themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.pooling import cells_within
from onnx2jax.kernels.window import Window
from onnx2jax.lowering import ChannelsLast
from onnx2jax.ops.attributes import require as require_choice
from onnx2jax.ops.nn.pooling import window_sums
from onnx2jax.ops.nn.windows import AUTO_PADS, explicit_window, halves
from onnx2jax.padding.call import Call, fixed_along, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched,
)
from onnx2jax.padding.rules.common import image, with_channels_last
from onnx2jax.padding.rules.reductions import least
from onnx2jax.padding.rules.reshaping import reshaped
from onnx2jax.padding.rules.slicing import with_margins
from onnx2jax.padding.values import Padded, Shape, broadcast, product, vector
from onnx2jax.sizes.expressions import (
    Dim,
    Size,
    capacity,
    fixed,
    is_proved,
    larger,
    note_product,
    require,
    same,
    simplified,
    smaller,
    traced,
)


@dataclass(frozen=True)
class _Slide:
    """An input that a window with fixed `pads` may slide over, as if it were not padded."""

    x: Padded
    window: Window
    #: The true margins, and the true size of the result, for each spatial axis.
    margins: list[tuple[Dim, Dim]]
    results: list[Dim]

    @property
    def attributes(self) -> dict[str, Any]:
        starts, ends = zip(*self.window.pads, strict=True)
        return {"auto_pad": "NOTSET", "pads": (*starts, *ends)}

    def giving(self, shape: Sequence[Dim]) -> "_Slide":
        """The same slide, with just the room that a result of this shape gets."""
        room, window, pads = [capacity(shape[0]), *self.x.data.shape[1:]], self.window, []
        for axis, (before, _) in enumerate(window.pads):
            stride, count = window.strides[axis], capacity(shape[2 + axis])
            reach = (count - 1) * stride + window.spans[axis] - before
            room[2 + axis] = min(room[2 + axis], reach + stride - 1)
            pads.append((before, max(reach - room[2 + axis], 0)))
        return replace(self, x=self.x.with_room(room), window=replace(window, pads=tuple(pads)))


def _declared(call: Call, shape: Sequence[int]) -> tuple[Window, str]:
    given, auto_pad = call.node.attributes, call.node.attributes.get("auto_pad") or "NOTSET"
    require_choice("auto_pad", auto_pad, AUTO_PADS)
    pads = () if auto_pad == "VALID" else given.get("pads", ())
    return explicit_window(
        shape, given.get("strides", ()), given.get("dilations", ()), pads
    ), auto_pad


def _slide(call: Call, x: Padded, shape: Sequence[int], fill: Any) -> _Slide:
    """The padding gets the `fill`. With None, the lowering must take it for zeros."""
    window, auto_pad = _declared(call, shape)
    rounds_up = call.node.attributes.get("ceil_mode") and auto_pad == "NOTSET"
    margins, results, pads = [], [], []
    for axis, size in enumerate(x.shape[2:]):
        span, stride, (before, after) = window.spans[axis], window.strides[axis], window.pads[axis]
        if auto_pad.startswith("SAME"):
            before, after = halves(larger(span - 1 - (size - 1) % stride, 0), auto_pad)
        steps = (size + before + after - span) // stride
        if rounds_up:  # the last window must start within the input or its leading margin
            steps = -((span - size - before - after) // stride)
            steps = larger(
                smaller(steps, (size + before - 1) // stride), (size + before - span) // stride
            )
        require(steps >= 0)
        margins.append((before, after))
        results.append(steps + 1)
        if isinstance(before, Size):
            x, before = with_margins(x, 2 + axis, before, 0, 0 if fill is None else fill), 0
        reach = (capacity(steps + 1) - 1) * stride + span - before - x.data.shape[2 + axis]
        pads.append((before, max(reach, 0) if rounds_up or isinstance(after, Size) else after))
    window = Window(window.shape, window.strides, window.dilations, tuple(pads))
    # Some kernels mix all positions within a tile, so even a window without margins needs this.
    mixes = fill is not None and (max(shape) > 1 or any(map(any, pads)))
    return _Slide(x.masked(fill, range(2, x.ndim)) if mixes else x, window, margins, results)


@rule("Conv", "onnx2jax.Conv", "com.microsoft.FusedConv")
@rule("ConvInteger", "QLinearConv", "com.microsoft.QLinearConv")
def convolution(call: Call) -> Any:
    name = "z" if call.node.op_type == "FusedConv" else "residual"
    if call[name] is not None and call[name].ndim == call["x"].ndim:
        call = stretched(call, "x", name, skip=call["x"].ndim - 1)
    (x, w), zero = _operands(call), call["x_zero"]
    fill = 0 if zero is None else call.lifted(zero).array.reshape(())
    is_float = call.node.op_type in ("Conv", "FusedConv")
    slide = _slide(call, x, w.shape[2:], None if is_float else fill)
    call = call.sized((x.shape[0], *slide.x.shape[2:]), (x.shape[0], *slide.results))
    shape, changes = (x.shape[0], w.shape[0], *slide.results), slide.attributes
    note_product(x.shape[0], *slide.results, *w.shape)
    if call["channels_last"]:
        [y] = call.run(x=slide.x, w=w, channels_last=0, **changes)
        return with_channels_last(Padded.of(y, shape))
    if call[name] is not None:
        total = broadcast(shape, call[name].shape)
        slide = slide.giving([*map(simplified, shape)])
        shape, changes = total, {**slide.attributes, name: call[name]}
    return Padded.of(call.run(x=slide.x, w=w, **changes)[0], shape)


@rule("ConvTranspose")
def transposed_convolution(call: Call) -> Any:
    x, w = _operands(call)
    x = fixed_along(x, range(2, x.ndim)) if call["output_shape"] else x
    window, _ = _declared(call, w.shape[2:])
    note_product(x.shape[0], *x.shape[2:], *w.shape)
    [y] = call.sized((x.shape[0], *x.shape[2:]), ()).run(x=x, w=w)
    sizes = []
    for size, room, result, stride in zip(
        x.shape[2:], x.data.shape[2:], y.shape[2:], window.strides, strict=True
    ):
        require(is_proved(size) or size > 0)
        sizes.append(result - (room - size) * stride)
    return Padded.of(y, (x.shape[0], y.shape[1], *sizes))


def _operands(call: Call) -> tuple[Padded, Any]:
    """The input, with the channels that the weight is made for, and the weight."""
    w, groups = fixed_along(call["w"], range(call["w"].ndim)), call["group"] or 1
    channels = w.shape[0] if call.node.is_op("ConvTranspose") else w.shape[1] * groups
    same(image(call).shape[1], channels)
    return image(call), w


@rule("MaxPool", "LpPool")
def pool(call: Call) -> Any:
    x, is_max = call.lifted(call["x"]), call.node.is_op("MaxPool")
    slide = _slide(call, x, call["kernel_shape"], least(x.dtype) if is_max else 0)
    changes = slide.attributes | ({"storage_order": 0} if is_max else {})
    y, *others = call.run(x=slide.x, ceil_mode=0, **changes)
    if any(call.node.outputs[1:]):
        others = [_true_indices(call, slide, x.shape, others[0].restored())]
    shape = (*x.shape[:2], *slide.results)
    return tuple(z if z is None else Padded.of(z, shape) for z in (y, *others))


def _true_indices(call: Call, slide: _Slide, shape: Shape, indices: jax.Array) -> jax.Array:
    """From indices into the padded data, to indices into the true tensor."""
    places = [*jnp.unravel_index(indices, slide.x.data.shape)]
    found = indices >= 0
    for axis, (before, _) in enumerate(slide.margins):
        at = places[2 + axis]
        if isinstance(before, Size):  # it is part of the data, where it wins ties
            at = at - traced(before)
            at = jnp.where(at < 0, at % slide.window.dilations[axis], at)
        places[2 + axis], found = at, found & (at < traced(shape[2 + axis]))
    spatial = range(2, len(shape))
    flat = jnp.zeros_like(indices)
    for axis in (0, 1, *(reversed(spatial) if call["storage_order"] else spatial)):
        flat = flat * traced(shape[axis]) + places[axis]
    return jnp.where(found, flat, -1)


@rule("MaxUnpool")
def max_unpool(call: Call) -> Any:
    x, (window, _) = call["x"], _declared(call, call["kernel_shape"])
    axes = zip(x.shape[2:], window.strides, window.shape, window.pads, strict=True)
    spatial = ((size - 1) * stride + cells - sum(pads) for size, stride, cells, pads in axes)
    shape = call.dims("output_shape") or [*x.shape[:2], *spatial]
    zeros = call.op("Expand", np.zeros((), x.dtype), vector([product(shape)]))
    indices, values = (call.op("Reshape", y, vector([-1])) for y in (call["indices"], x))
    return reshaped(call.lifted(call.op("ScatterElements", zeros, indices, values)), shape)


@rule("AveragePool")
def average_pool(call: Call) -> Any:
    x = call.lifted(call["x"])
    slide = _slide(call, x, call["kernel_shape"], 0)
    window = slide.window
    require(len(window.shape) == x.ndim - 2)
    sums = window_sums(call.ctx, widened(call.ctx.channels_last(slide.x.data)), window)
    counts = jnp.ones((), sums.dtype)
    for axis, (before, after) in enumerate(slide.margins):
        size = x.shape[2 + axis]
        low, high = (-before, size + after) if call["count_include_pad"] else (0, size)
        starts = jnp.arange(sums.shape[1 + axis]) * window.strides[axis] - traced(before)
        cells = cells_within(window, axis, starts, traced(low), traced(high))
        counts = counts[..., None] * cells.astype(sums.dtype)
    y = ChannelsLast((sums / counts[..., None]).astype(x.dtype))
    return Padded.of(y, (*x.shape[:2], *slide.results))


@rule("STFT")
def stft(call: Call) -> Any:
    x, window = call.lifted(call["signal"]), call["window"]
    x = fixed_along(x, range(2, x.ndim))
    [step] = call.dims("frame_step")
    [length] = call.dims("frame_length") or (
        [fixed(x.shape[1])] if window is None else window.shape
    )
    require(x.shape[1] >= length)
    [y] = call.run(signal=x)
    return Padded.of(y, (x.shape[0], (x.shape[1] - length) // step + 1, *y.shape[2:]))
