"""The native kernels for layers of floats: when each applies, and how it packs its weight.

The batch has no say in either, so that all batches share the packing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import DType
from onnx2jax.kernels.epilogue import Epilogue, Operation
from onnx2jax.kernels.kernel import Kernel, Packing
from onnx2jax.kernels.native import library, packing
from onnx2jax.kernels.window import Window
from onnx2jax.support.extent import Extent

_SPATIAL_AXES = 3
_LARGEST_WINDOW = 1 << 20


@dataclass(frozen=True)
class Layer:
    """A convolution of (N, ..., C). Without a window, it is a dense layer over the last axis."""

    x: jax.Array
    #: Of the weight: (outputs, inputs, ...) if it is `transposed`, and else (inputs, outputs).
    shape: tuple[int, ...]
    dtype: DType
    transposed: bool = True
    window: Window | None = None
    groups: int = 1
    epilogue: Epilogue = field(default_factory=Epilogue)
    extent: Extent | None = None

    @property
    def outputs(self) -> int:
        return self.shape[0 if self.transposed else 1]

    @property
    def inputs(self) -> int:
        """Of one group."""
        return self.shape[1 if self.transposed else 0]

    @cached_property
    def results(self) -> tuple[int, ...]:
        """The result's shape."""
        batch, spatial = self.x.shape[:1], self.x.shape[1:-1]
        leading = (*batch, *self.window.output_sizes(spatial)) if self.window else self.x.shape[:-1]
        return *leading, self.outputs

    @cached_property
    def is_usual(self) -> bool:
        """Whether the library takes its input and window. XLA says what is wrong with the rest."""
        window = self.window
        if not library.takes(self.x, library.floats(self.shape)) or self.x.ndim == 0:
            return False
        if self.x.shape[-1] != self.inputs * self.groups or self.outputs % self.groups:
            return False
        return window is None or (
            len(window.shape) <= _SPATIAL_AXES
            and all(abs(number) <= _LARGEST_WINDOW for number in _geometry(window))
            and min(self.results) > 0
        )

    def run(self, kernel: str, w: Any, integers: Sequence[int] = (), room: int = 0) -> jax.Array:
        """The kernel's result, with as much of the epilogue as it can do, and then the rest."""
        epilogue, shape = self.epilogue, self.results
        bias_fits = epilogue.bias is None or _is_of(epilogue.bias, (self.outputs,))
        operations, count = _native_steps(epilogue, shape) if bias_fits else ([], 0)
        adds = any(step[0] == Operation.RESIDUAL for step in operations)
        operands = [
            self.x.reshape(self._five(self.x.shape)),
            w,
            epilogue.bias if bias_fits and epilogue.bias is not None else library.absent(),
            lax.collapse(epilogue.residual, 0) if adds else library.absent(),  # type: ignore[arg-type]
            self._sizes(),
        ]
        results = [library.floats(self._five(shape))]
        results += [jax.ShapeDtypeStruct((room,), np.int32)] * bool(room)
        numbers = [number for step in operations for number in (*step, 0, 0, 0)[:4]]
        y = library.call(kernel, operands, results, [*_geometry(self.window), *integers], numbers)
        rest = Epilogue(None if bias_fits else epilogue.bias, epilogue.steps[count:])
        return rest(y.reshape(shape))

    def _four(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """Leading sizes as the batch, depth, height and width."""
        if self.window:
            return sizes[0], *(1,) * (_SPATIAL_AXES + 1 - len(sizes)), *sizes[1:]
        return math.prod(sizes[:-3]), *(1, 1, 1, *sizes)[-3:]

    def _five(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *self._four(shape[:-1]), shape[-1]

    def _sizes(self) -> Any:
        if self.extent is None or self.x.ndim > _SPATIAL_AXES + 2:
            return library.absent(np.int32)
        sizes = (*self._four(self.extent.inputs), *self._four(self.extent.results))
        return jnp.array(sizes, np.int32)


def _geometry(window: Window | None) -> list[int]:
    starts = [before for before, _ in window.pads] if window else []
    axes = (
        zip(window.shape, window.strides, window.dilations, starts, strict=True) if window else ()
    )
    numbers = [int(number) for axis in axes for number in axis]
    return [1, 1, 1, 0] * (_SPATIAL_AXES - len(starts)) + numbers


def _is_of(x: jax.Array | None, shape: tuple[int, ...]) -> bool:
    return x is not None and x.shape == shape and x.dtype == np.float32


def _native_steps(epilogue: Epilogue, shape: tuple[int, ...]) -> tuple[list[Sequence[float]], int]:
    """The operations for the epilogue's first steps, and how many steps those are."""
    operations: list[Sequence[float]] = []
    for count, step in enumerate(epilogue.steps):
        adds = step.native == ((Operation.RESIDUAL,),)
        if not step.native or (adds and not _is_of(epilogue.residual, shape)):
            return operations, count
        for operation in step.native:
            follows_affine = operations and operations[-1][0] == Operation.AFFINE
            if follows_affine and operation[:2] == (Operation.AFFINE, 1) and not operations[-1][2]:
                operations[-1] = (*operations[-1][:2], operation[2])  # a product, and then a sum
            else:
                operations.append(operation)
    return operations, len(epilogue.steps)


def _is_float(layer: Layer) -> bool:
    return layer.dtype == np.float32 and layer.is_usual


def _winograd_side(layer: Layer) -> int:
    """That of the squares with which it takes least time, or 0 if it is faster without."""
    window, inputs, outputs = layer.window, layer.inputs, layer.outputs
    if not _is_float(layer) or layer.groups > 1 or not window:
        return 0
    if (window.shape, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return 0
    _, height, width, _ = layer.results
    lanes = library.instruction_set().lanes

    def vectors(count: int) -> int:
        return -(-count // lanes)

    def cost(side: int) -> float:
        """In multiplications of vectors. Fetching a vector of weights takes about `lanes`."""
        if side == 0:
            return 9 * inputs * vectors(outputs) * (height * width + lanes / 2)
        squares, points = -(-height // side) * -(-width // side), (side + 2) ** 2
        products = inputs * vectors(outputs) * (max(squares, lanes) + lanes / 2)
        return points * (products + squares * (12 * vectors(inputs) + 16 * vectors(outputs)))

    return min((0, 2, 4), key=cost)


def _panels(layer: Layer) -> Packing:
    width = packing.panel_width(layer.outputs // layer.groups)
    options = {"groups": layer.groups, "transposed": layer.transposed, "width": width}
    return Packing(packing.panels, options)


def _winograd_panels(layer: Layer) -> Packing:
    options = {"side": _winograd_side(layer), "width": packing.panel_width(layer.outputs)}
    return Packing(packing.winograd_panels, options)


def _is_channelwise(layer: Layer) -> bool:
    if not _is_float(layer) or layer.groups == 1:
        return False
    each = layer.outputs // layer.groups
    is_depthwise = layer.inputs == 1 and each < library.instruction_set().lanes
    return is_depthwise or layer.inputs == each in (2, 4)


def _run_channelwise(layer: Layer, w: jax.Array) -> jax.Array:
    copies = layer.outputs // layer.x.shape[-1]
    return replace(layer, x=layer.x.repeat(copies, -1)).run("channelwise", w)


def _sum_pool(layer: Layer) -> jax.Array:
    lanes = library.instruction_set().lanes
    shape = math.prod(layer.shape[2:]), 1, layer.outputs + -layer.outputs % lanes
    return layer.run("channelwise", jnp.ones(shape, np.float32))


def _is_pool(layer: Layer) -> bool:
    """XLA is faster if most lanes would idle, or by one axis at a time for a large window."""
    return _is_float(layer) and layer.groups >= 4 and math.prod(layer.shape[2:]) <= 256


CHANNELWISE = Kernel[Layer](
    "native_depthwise",
    _run_channelwise,
    _is_channelwise,
    lambda layer: Packing(packing.by_cell, {"lanes": library.instruction_set().lanes}),
)
WINOGRAD = Kernel[Layer](
    "native_winograd",
    lambda layer, w: layer.run("winograd", w, [_winograd_side(layer)]),
    _winograd_side,
    _winograd_panels,
)
PRODUCT = Kernel[Layer]("native", lambda layer, w: layer.run("convolution", w), _is_float, _panels)
MAX_POOL = Kernel[Layer]("native", lambda layer: layer.run("max_pool", library.absent()), _is_pool)
SUM_POOL = Kernel[Layer]("native", _sum_pool, _is_pool)
