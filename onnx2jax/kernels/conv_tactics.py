"""Choosing how to convolve. A tactic packs a kernel of (outputs, inputs, ...), and then runs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.dtypes import DType
from onnx2jax.kernels import conv, grouped, matmul, winograd
from onnx2jax.kernels.window import Window


def _channels_last(w: jax.Array) -> jax.Array:
    return w.transpose(*range(2, w.ndim), 1, 0)


@dataclass(frozen=True)
class Tactic:
    name: str
    run: conv.Method
    pack: Callable[..., jax.Array] = _channels_last
    options: Mapping[str, int] = field(default_factory=dict)  # for `pack`
    scratch: int = 0  # the values that `run` stores on its way, for each position of the output

    def convolve(self, x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
        return window.by_bands(
            lambda x, window: self.run(x, kernel, window, groups), x, self.scratch
        )


LAX = Tactic("lax", conv.direct)


def im2col(kernel: tuple[int, ...], groups: int) -> Tactic:
    is_copied = math.prod(kernel[2:]) != 1
    return Tactic("im2col", conv.im2col, scratch=is_copied * groups * math.prod(kernel[1:]))


def fastest_on_cpu(
    sizes: tuple[int, ...], kernel: tuple[int, ...], dtype: DType, window: Window, groups: int
) -> Tactic:
    """By the layer's shape alone. The batch has no say, so that all batches share the packing."""
    outputs, inputs, *_ = kernel
    cells, results = math.prod(window.shape), window.output_sizes(sizes)
    if groups > 1 and inputs == 1 and window.is_unrolled:
        return Tactic("depthwise", conv.depthwise)
    large = groups == 1 and matmul.is_large(kernel, dtype)
    if cells == 1:
        return Tactic("matmul", _by_rows, _rows) if large else Tactic("matmul", conv.im2col)
    if dtype != jnp.float32 or not all(isinstance(size, int) for size in results):
        return LAX
    if groups > 1:
        return _for_groups(inputs, outputs, window, groups)
    if tile := winograd.tile_size(results, kernel, window):
        run, scratch = partial(winograd.convolve, tile=tile), winograd.scratch(kernel, tile)
        return Tactic("winograd", run, winograd.pack, {"tile": tile}, scratch)
    # XLA's kernel works along the last axis and the outputs, and idles where either is short.
    is_small = (results[-1] <= 8 or math.prod(results) <= 256) and cells <= 49
    if large and (is_small or window.shape == window.strides):
        return Tactic("im2col", _by_rows, _rows, scratch=cells * inputs)
    if large and outputs > 16:  # on a larger map, a transpose costs less than a second packing
        return Tactic("lax", _direct_from_rows, _rows)
    if 2 * outputs <= inputs and outputs <= 2 and cells <= 49 and max(window.strides) == 1:
        return Tactic("shifted", _shifted, _by_cell, scratch=cells * outputs)
    if outputs <= 24 and inputs >= min(8 * outputs, 96) and _has_few_rows(window):
        return Tactic("stacked", _stacked, _rows_as_outputs)
    if outputs <= 16 and results[-1] >= 32 and window.dilations[-1] == 1:
        count = min(32 // outputs, 8)
        options = {"count": count, "stride": window.strides[-1]}
        return Tactic("widened", partial(_widened, count=count), _side_by_side, options)
    return LAX


def _for_groups(inputs: int, outputs: int, window: Window, groups: int) -> Tactic:
    """For such groups, XLA's own kernel is two to nine times slower than these."""
    cells = math.prod(window.shape)
    if inputs * cells <= 72 and groups >= 8:
        return Tactic("interleaved", grouped.interleaved, grouped.by_lane, {"groups": groups})
    if inputs <= 32 and cells <= 25 and max(window.strides) == 1:
        return Tactic(
            "batched", grouped.batched, grouped.by_group, {"groups": groups}, cells * outputs
        )
    if inputs > 16 and groups <= 32:
        return Tactic("separate", grouped.separate, grouped.one_by_one, {"groups": groups})
    return LAX


def _rows(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, 1, -1).reshape(len(w), -1)


def _by_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    return matmul.times_rows_on_cpu(window.patches(x), rows)


def _direct_from_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    return conv.direct(x, rows.T.reshape(*window.shape, x.shape[-1], len(rows)), window, groups)


def _by_cell(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, (0, 1), (-2, -1))


def _shifted(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Multiply every position by every cell, and then add up the shifted planes."""
    planes = jnp.einsum("...i,toi->to...", x, lax.collapse(kernel, 0, -2))
    planes = lax.optimization_barrier(lax.collapse(planes, 1, 3))[..., None]
    taps = (window.tap(window.padded(planes[i]), cell) for i, cell in enumerate(window.cells))
    y = reduce(lax.add, taps)[..., 0]
    return jnp.moveaxis(y.reshape(kernel.shape[-2], x.shape[0], *y.shape[1:]), 0, -1)


def _has_few_rows(window: Window) -> bool:
    return len(window.shape) == 2 and 1 < window.shape[0] <= 3 and window.strides[0] == 1


def _rows_as_outputs(w: jax.Array) -> jax.Array:
    return lax.collapse(w.transpose(3, 1, 2, 0), 2)[None]


def _stacked(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve with each of the kernel's rows at once, and then add up the shifted results."""
    down = window.along(0)
    y = down.padded(lax.optimization_barrier(conv.direct(x, kernel, window.along(1), groups)))
    return reduce(lax.add, map(down.tap, jnp.split(y, len(down.cells), axis=-1), down.cells))


def _side_by_side(w: jax.Array, *, count: int, stride: int) -> jax.Array:
    """One wider kernel whose outputs are those of `count` neighbouring positions."""
    others = [(0, 0)] * (w.ndim - 1)
    shifted = [jnp.pad(w, [*others, (i * stride, (count - 1 - i) * stride)]) for i in range(count)]
    return _channels_last(jnp.concatenate(shifted))


def _widened(x: jax.Array, kernel: jax.Array, window: Window, groups: int, count: int) -> jax.Array:
    *others, width = window.output_sizes(x.shape[1:-1])
    (before, after), stride = window.pads[-1], window.strides[-1]
    wide = replace(
        window,
        shape=kernel.shape[:-2],
        strides=(*window.strides[:-1], stride * count),
        pads=(*window.pads[:-1], (before, after + -width % count * stride)),
    )
    y = conv.direct(x, kernel, wide, groups)
    return y.reshape(x.shape[0], *others, y.shape[-2] * count, y.shape[-1] // count)[..., :width, :]
