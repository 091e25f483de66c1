"""What follows a layer's product, element by element."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax

from onnx2jax.dtypes import DType


class Operation(IntEnum):
    """What a native kernel can do to its result `y`, with up to three numbers `a`, `b` and `c`."""

    RESIDUAL = 0  # y + residual
    AFFINE = 1  # y * a + b
    CLIP = 2  # y, at least a and at most b
    LEAKY_RELU = 3  # y, or y * a where it is negative
    SIGMOID = 4
    SWISH = 5  # y * sigmoid(y * a)
    HARD_SWISH = 6
    GELU = 7
    GELU_BY_TANH = 8
    QUANTIZE = 9  # the nearest multiple of a, from b * a to c * a
    TANH = 10


class Step(NamedTuple):
    apply: Callable[[jax.Array], jax.Array]
    #: The same as operations, each with its numbers. Empty if native kernels cannot do it.
    native: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True)
class Epilogue:
    bias: jax.Array | None = None
    steps: tuple[Step, ...] = ()
    #: What the step with `Operation.RESIDUAL` adds.
    residual: jax.Array | None = None
    #: That of the result, if the product is summed in a wider one.
    dtype: DType | None = None

    def __call__(self, y: jax.Array) -> jax.Array:
        y = y if self.bias is None else y + self.bias
        y = y.astype(self.dtype or y.dtype)
        for step in self.steps:
            y = step.apply(y)
        return y
