"""Convolutions and pools. The padding is made to look like the margin that they add themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.window import Window
from onnx2jax.lowering import ChannelsLast
from onnx2jax.ops.attributes import require as require_choice
from onnx2jax.ops.nn.windows import AUTO_PADS, explicit_window, halves
from onnx2jax.padding.call import Call, fixed_along, rule
from onnx2jax.padding.rules.reductions import least
from onnx2jax.padding.rules.slicing import with_margins
from onnx2jax.padding.sizes import (
    Dim,
    NoRule,
    Size,
    agree,
    capacity,
    fixed,
    larger,
    require,
    same,
    smaller,
    traced,
)
from onnx2jax.padding.values import Padded, broadcast, fitted, replaced, varying_sizes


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


def _declared(call: Call, shape: Sequence[int]) -> tuple[Window, str]:
    given, auto_pad = call.node.attributes, call.node.attributes.get("auto_pad") or "NOTSET"
    require_choice("auto_pad", auto_pad, AUTO_PADS)
    pads = () if auto_pad == "VALID" else given.get("pads", ())
    return explicit_window(
        shape, given.get("strides", ()), given.get("dilations", ()), pads
    ), auto_pad


def _slide(call: Call, x: Padded, shape: Sequence[int], fill: Any) -> _Slide:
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
            x, before = with_margins(x, 2 + axis, before, 0, fill), 0
        reach = (capacity(steps + 1) - 1) * stride + span - before - x.data.shape[2 + axis]
        pads.append((before, max(reach, 0) if rounds_up or isinstance(after, Size) else after))
    window = Window(window.shape, window.strides, window.dilations, tuple(pads))
    # Some kernels mix all positions within a tile, so even a window without margins needs this.
    mixes = max(shape) > 1 or any(map(any, pads))
    return _Slide(x.masked(fill, range(2, x.ndim)) if mixes else x, window, margins, results)


@rule("Conv", "onnx2jax.Conv", "com.microsoft.FusedConv", "ConvInteger", "QLinearConv")
def convolution(call: Call) -> Any:
    x, w, zero = _image(call), fixed_along(call["w"], range(call["w"].ndim)), call["x_zero"]
    slide = _slide(call, x, w.shape[2:], 0 if zero is None else call.lifted(zero).array.reshape(()))
    shape, changes = (x.shape[0], w.shape[0], *slide.results), slide.attributes
    for name in ("residual", "z"):
        if (added := call[name]) is not None:
            shape = tuple(map(same, shape, broadcast(shape, added.shape)))
            room = (
                slide.x.data.shape[0],
                w.shape[0],
                *slide.window.output_sizes(slide.x.data.shape[2:]),
            )
            added = fitted(call.lifted(added), shape)
            pairs = zip(added.data.shape, room[len(room) - added.ndim :], added.shape, strict=True)
            changes[name] = added.with_room([1 if agree(n, 1) else new for old, new, n in pairs])
    return Padded.of(call.run(x=slide.x, w=w, **changes)[0], shape)


@rule("ConvTranspose")
def transposed_convolution(call: Call) -> Any:
    x, w = _image(call), fixed_along(call["w"], range(call["w"].ndim))
    x = fixed_along(x, range(2, x.ndim)) if call["output_shape"] else x
    window, _ = _declared(call, w.shape[2:])
    [y] = call.run(x=x.masked(0, range(2, x.ndim)), w=w)
    sizes = []
    for size, room, result, stride in zip(
        x.shape[2:], x.data.shape[2:], y.shape[2:], window.strides, strict=True
    ):
        require(size > 0)
        sizes.append(result - (room - size) * stride)
    return Padded.of(y, (x.shape[0], y.shape[1], *sizes))


def _image(call: Call) -> Padded:
    """The input, with the channels that the weight is made for."""
    x, w = call.lifted(call["x"]), call["w"]
    groups = call.node.attributes.get("group", 1)
    channels = w.shape[0] if call.node.is_op("ConvTranspose") else w.shape[1] * groups
    return Padded.of(x.data, replaced(x.shape, 1, fixed(same(x.shape[1], channels))))


@rule("MaxPool", "LpPool")
def pool(call: Call) -> Any:
    if any(call.node.outputs[1:]):
        raise NoRule("has no rule for padding in its indices", varying_sizes(call.inputs))
    x = call.lifted(call["x"])
    fill = least(x.dtype) if call.node.is_op("MaxPool") else 0
    slide = _slide(call, x, call["kernel_shape"], fill)
    y = call.run(x=slide.x, ceil_mode=0, **slide.attributes)[0]
    return Padded.of(y, (*x.shape[:2], *slide.results))


@rule("AveragePool")
def average_pool(call: Call) -> Any:
    x = call.lifted(call["x"])
    slide = _slide(call, x, call["kernel_shape"], 0)
    wide = slide.x.with_stored(widened(slide.x.stored))
    y = call.run(x=wide, ceil_mode=0, count_include_pad=1, **slide.attributes)[0].stored
    window = slide.window
    for axis, (before, after) in enumerate(slide.margins):
        size = x.shape[2 + axis]
        low, high = (-before, size + after) if call["count_include_pad"] else (0, size)
        starts = jnp.arange(y.shape[1 + axis]) * window.strides[axis] - traced(before)
        cells = starts[:, None] + np.arange(window.shape[axis]) * window.dilations[axis]
        counts = ((cells >= traced(low)) & (cells < traced(high))).sum(axis=1, dtype=y.dtype)
        y = y * (window.shape[axis] / counts).reshape(-1, *[1] * (y.ndim - 2 - axis))
    return Padded.of(ChannelsLast(y.astype(x.dtype)), (*x.shape[:2], *slide.results))


@rule("STFT")
def stft(call: Call) -> Any:
    x, window = call.lifted(call["signal"]), call["window"]
    x = fixed_along(x, range(2, x.ndim))
    [step], [length] = call.dims("frame_step"), call.dims("frame_length") or window.shape
    require(x.shape[1] >= length)
    [y] = call.run(signal=x)
    return Padded.of(y, (x.shape[0], (x.shape[1] - length) // step + 1, *y.shape[2:]))
