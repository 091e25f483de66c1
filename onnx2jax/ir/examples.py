"""Example inputs, made up for a command that is given none, or to find what a file omits."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.errors import InputError
from onnx2jax.ir.dimensions import Axis, dynamic_axes
from onnx2jax.ir.module import Module
from onnx2jax.ir.signature import ValueSpec

#: Makes an array of numbers, as `np.ones` and `jax.ShapeDtypeStruct` do.
MakeArray: TypeAlias = Callable[[tuple[int, ...], DType], Any]


class ExampleSizes(NamedTuple):
    """Sizes for the kinds of dynamic axis. No file records the kind, so they are assumptions."""

    batch: int = 1
    #: Long enough to survive a convolutional network's strides.
    image: int = 224
    other: int = 32
    #: At a decoder's first step, its mask is as long as its tokens.
    past: int = 0

    def of(self, axis: Axis) -> int:
        name, shape = axis.spec.name, axis.spec.shape or ()
        if name.startswith("past") and axis.position == len(shape) - 2 > 0:
            return self.past
        if axis.position == 0 or "batch" in axis.dimension.lower():
            return self.batch
        is_image = len(shape) == 4 and 3 in (shape[1], shape[3]) and "past" not in name
        return self.image if is_image else self.other


#: To try in turn until a model takes them. A batch of 1 comes last, because a Squeeze without axes
#: would drop it.
CANDIDATE_SIZES = (
    *(ExampleSizes(2, n, n, past=n) for n in (32, 224, 48)),
    ExampleSizes(2, 2, 2, past=0),
    ExampleSizes(2, 2, 2, past=2),
    ExampleSizes(2, 1024, 1024, past=0),
    *(ExampleSizes(1, n, n, past=0) for n in (32, 224, 1)),
)
_SEQUENCE_LENGTH = 2
#: Like elementwise operators, they leave a tensor's channels where and as many as they are.
_KEEP_CHANNELS = ("Identity", "Pad", "BatchNormalization", "QuantizeLinear", "DequantizeLinear")


def example_input(
    spec: ValueSpec, size_of: Callable[[Axis], int], make: MakeArray = np.ones
) -> Any:
    """None for a map, and where the type or the rank is unknown.

    Ones are valid as ids, masks, lengths and counts.
    """
    if spec.kind == "map" or spec.shape is None or (dtype := spec.dtype) is None:
        return None
    sizes: list[Any] = list(spec.shape)
    for axis in dynamic_axes(spec):
        sizes[axis.position] = size_of(axis)
    shape = tuple(sizes)

    def tensor() -> Any:
        return np.full(shape, "text", object) if dtype == dtypes.STRING else make(shape, dtype)

    try:
        return tensor() if spec.kind == "tensor" else [tensor() for _ in range(_SEQUENCE_LENGTH)]
    except (MemoryError, ValueError) as error:
        raise InputError(f"input {spec.name!r} of shape {shape} does not fit in memory.") from error


def example_feeds(module: Module, sizes: ExampleSizes) -> dict[str, Any]:
    """All that a call needs. Raises `InputError` if an input cannot be made up."""
    widths = input_widths(module)

    def size_of(axis: Axis) -> int:
        return widths.get((axis.spec.name, axis.position), sizes.of(axis))

    specs = module.signature.required
    return module.signature.checked(
        {x.name: {} if x.kind == "map" else example_input(x, size_of) for x in specs}
    )
