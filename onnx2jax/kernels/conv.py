"""Ways to convolve. All take x as (N, ..., C), and the kernel as `channels_last` or `as_rows`."""

import math
import operator
import string
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels import loops
from onnx2jax.kernels.derivatives import Method, differentiated
from onnx2jax.kernels.matmul import matmul, times_rows_on_cpu
from onnx2jax.kernels.window import Window


def direct(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    groups: int,
    input_dilation: tuple[int, ...] | None = None,
    orders: tuple[str, str, str] = ("N*C", "*IO", "N*C"),
) -> jax.Array:
    """XLA's own convolution, which is the vendor's kernel on a GPU or TPU.

    XLA gets the image, the kernel and the result in these `orders`. "*" is the spatial axes.
    """
    if any(jax.export.is_symbolic_dim(size) for pad in window.pads for size in pad):
        x, window = window.padded(x), window.unpadded  # XLA's own takes only constant padding
    spatial = string.ascii_lowercase[: x.ndim - 2]
    image, weights, result = (order.replace("*", spatial) for order in orders)
    usual = f"N{spatial}C"
    y = lax.conv_general_dilated(
        _reordered(x, usual, image),
        _reordered(kernel, f"{spatial}IO", weights),
        window.strides,
        window.pads,
        lhs_dilation=input_dilation,
        rhs_dilation=window.dilations,
        dimension_numbers=(image, weights, result),
        feature_group_count=groups,
    )
    return _reordered(y, result, usual)


def _reordered(x: jax.Array, old: str, new: str) -> jax.Array:
    return lax.transpose(x, [*map(old.index, new)])


# XLA's CPU kernels take only the usual orders. It rearranges other convolutions to suit, but not
# within a loop or a branch, where they run 30 times slower. A gradient swaps the axes' roles, so
# these derivatives have the orders that give it the usual ones.
for_image_gradient = partial(direct, orders=("N*C", "*OI", "N*C"))
for_kernel_gradient = partial(direct, orders=("C*N", "I*O", "*NC"))


def with_kernel_gradient(by_kernel: Method) -> Method:
    return differentiated(
        lambda x, kernel, window, groups: direct(x, kernel, window, groups),  # without its defaults
        by_image=for_image_gradient,
        by_kernel=by_kernel,
    )


direct_on_cpu = with_kernel_gradient(for_kernel_gradient)


def im2col(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Lay each patch out as a row, and multiply. For a 1x1 kernel nothing is copied."""
    *_, per_group, outputs = kernel.shape
    if window.is_unrolled:
        patches = jnp.concatenate(window.taps(window.padded(x)), axis=-1)
    else:
        patches = window.patches(x)
    if groups == 1:
        return matmul(patches, kernel.reshape(patches.shape[-1], outputs))
    positions, cells = patches.shape[:-1], math.prod(window.shape)
    patches = patches.reshape(*positions, cells, groups, per_group)
    grouped = kernel.reshape(cells, per_group, groups, outputs // groups)
    wide = dtypes.accumulator(x.dtype)
    y = jnp.einsum("...tgi,tigo->...go", patches, grouped, preferred_element_type=wide)
    return y.reshape(*positions, outputs).astype(x.dtype)


def depthwise(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Shifted multiply-adds, for one input channel per group."""
    padded, rows = _by_channel(x, kernel, window, groups)
    taps = window.taps(padded)
    y = taps[0] * rows[0]
    for index in range(1, len(taps)):
        y += taps[index] * rows[index]
    return y.astype(x.dtype)


def depthwise_in_a_loop(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For the kernel's gradient, which is then seven times as fast: XLA would store every tap."""
    padded, rows = _by_channel(x, kernel, window, groups)
    return _cell_by_cell(operator.mul, padded, rows, window).astype(x.dtype)


def products_in_a_loop(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """For a wide kernel's gradient, which then takes 10 to 45% less time."""
    return _cell_by_cell(jnp.matmul, window.padded(x), lax.collapse(kernel, 0, -2), window)


def _cell_by_cell(
    times: Callable[[jax.Array, jax.Array], jax.Array],
    padded: jax.Array,
    rows: jax.Array,
    window: Window,
) -> jax.Array:
    """The sum of each cell's tap times its row."""
    sizes = (n - span + 1 for n, span in zip(padded.shape[1:-1], window.spans, strict=True))
    reach = (padded.shape[0], *sizes, padded.shape[-1])
    starts = np.pad(np.multiply(window.cells, window.dilations), ((0, 0), (1, 1))).astype(np.int32)

    @partial(jax.checkpoint, prevent_cse=False)
    def term(start: jax.Array, row: jax.Array) -> jax.Array:
        tap = lax.dynamic_slice(padded, list(start), reach)
        return times(lax.slice(tap, (0,) * tap.ndim, reach, (1, *window.strides, 1)), row)

    first = window.tap(padded, window.cells[0])
    zeros = jnp.zeros_like(first, rows.dtype, (*first.shape[:-1], rows.shape[-1]))
    y, _ = loops.scan(lambda y, cell: (y + term(*cell), None), zeros, (jnp.asarray(starts), rows))
    total: jax.Array = y
    return total


def _by_channel(
    x: jax.Array, kernel: jax.Array, window: Window, groups: int
) -> tuple[jax.Array, jax.Array]:
    """The padded image with a channel for each output, and the kernel with a row for each cell."""
    outputs = kernel.shape[-1]
    if outputs != groups:
        x = jnp.repeat(x, outputs // groups, axis=-1)
    rows = kernel.reshape(len(window.cells), outputs).astype(dtypes.accumulator(x.dtype))
    # Without the barrier, XLA recomputes the previous layer's activation for every tap.
    return lax.optimization_barrier(window.padded(x)), rows


def channels_last(w: jax.Array) -> jax.Array:
    return w.transpose(*range(2, w.ndim), 1, 0)


def as_rows(w: jax.Array) -> jax.Array:
    return jnp.moveaxis(w, 1, -1).reshape(len(w), -1)


def by_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    return times_rows_on_cpu(window.patches(x), rows)


_wide_on_cpu = with_kernel_gradient(products_in_a_loop)


def direct_from_rows(x: jax.Array, rows: jax.Array, window: Window, groups: int) -> jax.Array:
    kernel = rows.T.reshape(*window.shape, x.shape[-1] // groups, len(rows))
    is_wide = groups == 1 and math.prod(kernel.shape[-2:]) >= 1 << 16
    return (_wide_on_cpu if is_wide else direct_on_cpu)(x, kernel, window, groups)
