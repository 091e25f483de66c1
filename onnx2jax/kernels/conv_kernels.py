"""The kernels that convolve: when each pays, as measured on CPU, and how it packs.

The batch has no say in either, so that all batches share the packing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import jax.numpy as jnp

from onnx2jax.kernels import conv, grouped, matmul, narrow
from onnx2jax.kernels.derivatives import Method, differentiated
from onnx2jax.kernels.kernel import Kernel, Packing
from onnx2jax.kernels.layer import Layer
from onnx2jax.kernels.window import Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Convolution(Layer):
    """A layer with a window. Its weight is (outputs, inputs, *window.shape)."""

    window: Window = field(kw_only=True)

    @property
    def cells(self) -> int:
        return math.prod(self.window.shape)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Of the result's spatial axes."""
        return self.results[1:-1]

    @property
    def is_large(self) -> bool:
        return self.groups == 1 and matmul.is_large(self.shape, self.dtype)

    @cached_property
    def is_usual(self) -> bool:
        """Whether it is of the kind that the kernels were measured on."""
        return self.dtype == jnp.float32 and all(isinstance(size, int) for size in self.sizes)

    @property
    def is_dense(self) -> bool:
        return self.is_usual and self.groups == 1

    @property
    def is_grouped(self) -> bool:
        """For the groups below, XLA's own kernel is two to nine times slower than ours."""
        return self.is_usual and self.groups > 1

    @property
    def is_unstrided(self) -> bool:
        return max(self.window.strides) == 1


def _kernel(
    name: str,
    method: Method,
    recipe: Callable[..., jax.Array],
    supports: Callable[[Convolution], object],
    *,
    packing: Callable[[Convolution], dict[str, int]] = lambda c: {},
    scratch: Callable[[Convolution], int] = lambda c: 0,
) -> Kernel[Convolution]:
    """`scratch` counts the values that the method stores on its way, for each output position."""

    def run(c: Convolution, w: jax.Array) -> jax.Array:
        return c.window.by_bands(lambda x, window: method(x, w, window, c.groups), c.x, scratch(c))

    return Kernel(name, run, supports, lambda c: Packing(recipe, packing(c)))


def _patch_size(c: Convolution) -> int:
    return 0 if c.cells == 1 else c.groups * c.inputs * c.cells


def _groups(c: Convolution) -> dict[str, int]:
    return {"groups": c.groups}


def _with_quick_gradients(method: Method, order: tuple[int, ...]) -> Method:
    """`order` turns the method's packing into that of `grouped.one_by_one`."""

    def repacked(other: Method) -> Method:
        return lambda x, kernel, window, groups: other(x, kernel.transpose(order), window, groups)

    by_image, by_kernel = repacked(grouped.in_a_loop), repacked(grouped.bundled)
    return differentiated(method, by_image=by_image, by_kernel=by_kernel)


def _idles_lax(c: Convolution) -> bool:
    """XLA's kernel works along the last axis and the outputs, and idles where either is short."""
    is_small = (c.sizes[-1] <= 8 or math.prod(c.sizes) <= 256) and c.cells <= 49
    return is_small or c.window.shape == c.window.strides


def _has_few_rows(window: Window) -> bool:
    return len(window.shape) == 2 and 1 < window.shape[0] <= 3 and window.strides[0] == 1


LAX = replace(_kernel("lax", conv.direct, conv.channels_last, lambda c: True), runs_on="all")
LAX_ON_CPU = _kernel("lax", conv.direct_on_cpu, conv.channels_last, lambda c: c.groups == 1)
IM2COL = replace(
    _kernel("im2col", conv.im2col, conv.channels_last, lambda c: True, scratch=_patch_size),
    runs_on="all",
)
DEPTHWISE = _kernel(
    "depthwise",
    differentiated(conv.depthwise, by_image=conv.depthwise, by_kernel=conv.depthwise_in_a_loop),
    conv.channels_last,
    lambda c: c.groups > 1 and c.inputs == 1 and c.window.is_unrolled,
)
POINTWISE_BY_ROWS = _kernel(
    "matmul", conv.by_rows, conv.as_rows, lambda c: c.cells == 1 and c.is_large
)
POINTWISE = _kernel("matmul", conv.im2col, conv.channels_last, lambda c: c.cells == 1)
INTERLEAVED = _kernel(
    "interleaved",
    _with_quick_gradients(grouped.interleaved, (3, 0, 1, 2)),
    grouped.by_lane,
    lambda c: c.is_grouped and c.inputs * c.cells <= 72 and c.groups >= 8,
    packing=_groups,
)
BATCHED = _kernel(
    "batched",
    _with_quick_gradients(grouped.batched, (0, 2, 1, 3)),
    grouped.by_group,
    lambda c: c.is_grouped and c.inputs <= 32 and c.cells <= 25 and c.is_unstrided,
    packing=_groups,
    scratch=lambda c: c.cells * c.outputs,
)
GROUPED_IM2COL = _kernel(
    "im2col",
    grouped.by_patches,
    grouped.one_by_one,
    lambda c: c.is_grouped and c.inputs > 16 and c.cells > 49 and math.prod(c.sizes) <= 256,
    packing=_groups,
    scratch=_patch_size,
)
SEPARATE = _kernel(
    "separate",
    grouped.separate,
    grouped.one_by_one,
    lambda c: c.is_grouped and c.inputs > 16 and c.groups <= 32,
    packing=_groups,
)
IM2COL_BY_ROWS = _kernel(
    "im2col",
    conv.by_rows,
    conv.as_rows,
    lambda c: c.is_dense and c.is_large and _idles_lax(c),
    scratch=_patch_size,
)
# On a larger map, a transpose costs less than a second packing.
LAX_FROM_ROWS = _kernel(
    "lax",
    conv.direct_from_rows,
    conv.as_rows,
    lambda c: c.is_dense and c.is_large and c.outputs > 16,
)
# cuDNN takes its weights so. From any other order, XLA transposes them in every call.
LAX_ON_GPU = replace(LAX_FROM_ROWS, supports=lambda c: True, runs_on="gpu")
SHIFTED = _kernel(
    "shifted",
    narrow.shifted,
    narrow.by_cell,
    lambda c: (
        c.is_dense and c.outputs <= min(c.inputs // 2, 2) and c.cells <= 49 and c.is_unstrided
    ),
    scratch=lambda c: c.cells * c.outputs,
)
STACKED = _kernel(
    "stacked",
    narrow.stacked,
    narrow.rows_as_outputs,
    lambda c: (
        c.is_dense
        and c.outputs <= 24
        and c.inputs >= min(8 * c.outputs, 96)
        and _has_few_rows(c.window)
    ),
)
FEW_OUTPUTS = _kernel(
    "lax",
    conv.with_kernel_gradient(narrow.banded),
    conv.channels_last,
    lambda c: (
        c.is_dense and 0 < c.outputs <= 16 and c.sizes[-1] >= 32 and c.window.dilations[-1] == 1
    ),
)
