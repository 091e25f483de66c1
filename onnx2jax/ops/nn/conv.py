"""Convolutions. They take any layout and give channels-last, which later nodes carry along."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from onnx2jax.kernels import conv, conv_transpose
from onnx2jax.kernels.conv_kernels import Convolution
from onnx2jax.kernels.epilogue import Epilogue
from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.table import CONVOLUTIONS, NATIVE_CONVOLUTION
from onnx2jax.kernels.window import Window
from onnx2jax.lowering import ChannelsLast, Context, Tensor, lowering
from onnx2jax.lowering.symbolic.sizes import with_simplified_shape
from onnx2jax.ops.attributes import require, with_attributes_of
from onnx2jax.ops.dispatch import natively, run_kernel
from onnx2jax.ops.layouts import image_of
from onnx2jax.ops.nn.windows import AUTO_PADS, check_fits, explicit_window, halves, sliding_window
from onnx2jax.support.extent import Extent


@with_attributes_of(sliding_window)
def convolution_layer(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    epilogue: Epilogue,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Layer:
    _check_kernel(x, w, kernel_shape, channels=w.shape[1] * group)
    window = sliding_window(x.shape[2:], w.shape[2:], **attributes)
    check_fits(window, x.shape[2:])
    return Layer(image_of(ctx, x), w.shape, w.dtype, True, window, group, epilogue, ctx.extent)


@lowering("Conv", raw=("x", "w"))
@with_attributes_of(convolution_layer)
def convolution(
    ctx: Context, x: Tensor, w: Tensor, b: jax.Array | None = None, **attributes: Any
) -> ChannelsLast:
    return ChannelsLast(convolve(ctx, convolution_layer(ctx, x, w, Epilogue(b), **attributes), w))


def convolve(ctx: Context, layer: Layer, w: Tensor) -> jax.Array:
    """The layer's result, with the weight as floats."""

    def plain(ctx: Context) -> jax.Array:
        assert layer.window is not None
        image = layer.extent.cleared(layer.x) if layer.extent else layer.x
        job = Convolution(image, w.shape[0], w.shape[1], w.dtype, layer.window, layer.groups)
        y = run_kernel(ctx, CONVOLUTIONS[ctx.options.conv], job, w)
        return layer.epilogue(with_simplified_shape(y))

    kernels = NATIVE_CONVOLUTION if ctx.options.conv == "auto" else ()
    return natively(ctx, kernels, replace(layer, dtype=w.dtype), w, plain=plain)


def _check_kernel(x: Tensor, w: Tensor, kernel_shape: Sequence[int], channels: int) -> None:
    if x.ndim != w.ndim or x.ndim < 3:
        raise ValueError(f"the input must have the kernel's rank, {w.ndim}, but has rank {x.ndim}")
    if x.shape[1] != channels:
        raise ValueError(f"the kernel needs {channels} channels, but the input has {x.shape[1]}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, but the kernel is {w.shape[2:]}")


@lowering("ConvTranspose", raw=("x", "w"))
def transposed_convolution(
    ctx: Context,
    x: Tensor,
    w: Tensor,
    b: jax.Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> ChannelsLast:
    _check_kernel(x, w, kernel_shape, channels=w.shape[0])
    require("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    window = explicit_window(w.shape[2:], strides, dilations, () if auto_pad == "VALID" else pads)
    extents = _output_extents(x.shape[2:], window, auto_pad, output_padding, output_shape)
    image = image_of(ctx, x)

    def cropped(y: jax.Array) -> jax.Array:
        edges = zip(extents, y.shape[1:-1], strict=True)
        config = [(-start, start + size - full, 0) for (start, size), full in edges]
        return lax.pad(y, y.dtype.type(0), [(0, 0, 0), *config, (0, 0, 0)])

    def by_dilation() -> jax.Array:
        """Put zeros between the inputs, and convolve. Only vendor kernels skip those zeros."""
        flipped = ctx.derived(conv_transpose.flipped, w, groups=group)
        kernel = ctx.packed(conv.channels_last, flipped)
        full = conv_transpose.full_window(window.shape, window.dilations)
        cleared = ctx.extent.cleared(image) if ctx.extent else image
        return cropped(conv.direct(cleared, kernel, full, group, input_dilation=window.strides))

    def by_phases() -> jax.Array:
        dense = ctx.derived(conv_transpose.phases, w, groups=group, strides=window.strides)
        full = conv_transpose.full_window(dense.shape[2:], window.dilations)
        extent = ctx.extent and _extent_of_phases(ctx.extent, extents, window, image.shape)
        y = convolve(
            ctx, Layer(image, dense.shape, w.dtype, True, full, group, extent=extent), dense
        )
        return cropped(conv_transpose.interleaved(y, window.strides, group))

    if ctx.options.conv == "lax" or max(window.dilations) > 1:
        y = by_dilation()
    elif ctx.options.conv == "im2col":
        y = by_phases()
    else:
        y = ctx.by_platform(cpu=by_phases, other=by_dilation)
    return ChannelsLast(y if b is None else y + b)


def _extent_of_phases(
    extent: Extent, wanted: list[tuple[int, int]], window: Window, room: Sequence[int]
) -> Extent:
    """Enough of the phases' positions to fill the true result."""
    results = [extent.inputs[0]]
    for axis, (start, size) in enumerate(wanted):
        spare = max(-(-(start + size) // window.strides[axis]) - room[1 + axis], 0)
        results.append(extent.inputs[1 + axis] + spare)
    return Extent(extent.inputs, tuple(results))


def _output_extents(
    sizes: Sequence[int],
    window: Window,
    auto_pad: str,
    output_padding: Sequence[int],
    output_shape: Sequence[int],
) -> list[tuple[int, int]]:
    """For each axis, where the output starts within the full result, and its size."""
    extents = []
    for axis, size in enumerate(sizes):
        stride, (before, after) = window.strides[axis], window.pads[axis]
        extra = output_padding[axis] if output_padding else 0
        full = stride * (size - 1) + window.spans[axis] + extra
        if output_shape or auto_pad.startswith("SAME"):
            # Some exporters put the batch and the channels in output_shape too.
            wanted = output_shape[axis - len(sizes)] if output_shape else size * stride
            extents.append((halves(jax.core.max_dim(full - wanted, 0), auto_pad)[0], wanted))
        else:
            extents.append((before, full - before - after))
    return extents
