"""A layer as the native kernels take it: five axes, a window, true sizes and an epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import DType
from onnx2jax.kernels.epilogue import Epilogue, Operation
from onnx2jax.kernels.native import library
from onnx2jax.kernels.window import Window
from onnx2jax.support.extent import Extent

_SPATIAL_AXES = 3
_LARGEST_WINDOW = 1 << 20
# So few rows wait for their weights, so skipping the padded ones would gain little.
_FEW_ROWS = 8


@jax.tree_util.register_dataclass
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
    #: Whether the kernel gets the weight in the file's layout, and must pack it in every call.
    packs_in_call: bool = False
    #: Whether the graph shows that its input runs in time, although its margins do not.
    is_causal: bool = False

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
            and all(
                abs(number) <= _LARGEST_WINDOW
                for number in _geometry(window, range(len(window.shape)))
            )
            and min(self.results) > 0
        )

    @cached_property
    def axes(self) -> list[int]:
        """The spatial axes in the kernels' order, which has those of a single position first."""
        window, sizes = self.window, self.x.shape[1:-1]
        if window is None:
            return []
        moves = zip(sizes, self.results[1:-1], window.shape, strict=True)
        return sorted(range(len(sizes)), key=[max(each) > 1 for each in moves].__getitem__)

    def run(
        self,
        kernel: str,
        w: Any,
        integers: Sequence[int] = (),
        room: int = 0,
        extra: Sequence[Any] = (),
    ) -> jax.Array:
        """The kernel's result, with as much of the epilogue as it can do, and then the rest."""
        epilogue, shape = self.epilogue, self.results
        bias_fits = epilogue.bias is None or _is_of(epilogue.bias, (self.outputs,))
        operations, count = _native_steps(epilogue, shape) if bias_fits else ([], 0)
        adds = any(step[0] == Operation.RESIDUAL for step in operations)
        sizes = self._sizes()
        operands = [
            self.x.reshape(self._five(self.x.shape)),
            w,
            epilogue.bias if bias_fits and epilogue.bias is not None else library.absent(),
            lax.collapse(epilogue.residual, 0) if adds else library.absent(),  # type: ignore[arg-type]
            library.absent(np.int32) if sizes is None else sizes,
            *extra,
        ]
        results = [library.floats(self._five(shape))]
        results += [jax.ShapeDtypeStruct((room,), np.int32)] * bool(room)
        numbers = [number for step in operations for number in (*step, 0, 0, 0)[:4]]
        geometry = _geometry(self.window, self.axes)
        stackable = () if sizes is not None else (0, 3) if adds else (0,)  # sizes are an item's
        y = library.call(kernel, operands, results, [*geometry, *integers], numbers, stackable)
        return (epilogue.after(count) if bias_fits else epilogue)(y.reshape(shape))

    def pull(self, kernel: str, cotangent: jax.Array) -> jax.Array:
        """The input's gradient, by a kernel that needs no weight."""
        x, given = (x.reshape(self._five(x.shape)) for x in (self.x, cotangent))
        operands, geometry = (x, given, library.absent(np.int32)), _geometry(self.window, self.axes)
        y = library.call(kernel, operands, [library.floats(x.shape)], geometry, stackable=(0, 1))
        return y.reshape(self.x.shape)

    def _four(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """Leading sizes as the batch, depth, height and width."""
        if self.window:
            spatial = (sizes[1 + axis] for axis in self.axes)
            return sizes[0], *(1,) * (_SPATIAL_AXES + 1 - len(sizes)), *spatial
        return math.prod(sizes[:-3]), *(1, 1, 1, *sizes)[-3:]

    def _five(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *self._four(shape[:-1]), shape[-1]

    def _sizes(self) -> jax.Array | None:
        is_small = self.window is None and math.prod(self.x.shape[:-1]) <= _FEW_ROWS
        if self.extent is None or is_small or self.x.ndim > _SPATIAL_AXES + 2:
            return None
        sizes = (*self._four(self.extent.inputs), *self._four(self.extent.results))
        return jnp.array(sizes, np.int32)


def _geometry(window: Window | None, axes: Sequence[int]) -> list[int]:
    numbers = [1, 1, 1, 0] * (_SPATIAL_AXES - len(axes))
    for i in axes:
        assert window is not None
        numbers += window.shape[i], window.strides[i], window.dilations[i], window.pads[i][0]
    return numbers


def _is_of(x: jax.Array | None, shape: tuple[int, ...]) -> bool:
    return x is not None and x.shape == shape and x.dtype == np.float32


def _native_steps(epilogue: Epilogue, shape: tuple[int, ...]) -> tuple[list[Sequence[float]], int]:
    """The operations for the epilogue's first steps, and how many steps those are."""
    operations: list[Sequence[float]] = []
    for count, step in enumerate(epilogue.steps):
        if not step.native or (step.apply is None and not _is_of(epilogue.residual, shape)):
            return operations, count
        for operation in step.native:
            follows_affine = operations and operations[-1][0] == Operation.AFFINE
            if follows_affine and operation[:2] == (Operation.AFFINE, 1) and not operations[-1][2]:
                operations[-1] = (*operations[-1][:2], operation[2])  # a product, and then a sum
            else:
                operations.append(operation)
    return operations, len(epilogue.steps)
