"""What follows a layer's product, element by element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple, cast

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


class EpilogueStep(NamedTuple):
    #: None adds the epilogue's residual.
    apply: Callable[[jax.Array], jax.Array] | None
    #: The same as operations, each with its numbers. Empty if native kernels cannot do it.
    native: tuple[tuple[float, ...], ...] = ()
    #: Whether it is Relu, whose slope follows from its result.
    rectifies: bool = False

    @property
    def is_linear(self) -> bool:
        return [x[0] for x in self.native] in ([Operation.RESIDUAL], [Operation.AFFINE])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    bias: jax.Array | None = None
    steps: tuple[EpilogueStep, ...] = ()
    residual: jax.Array | None = None
    #: That of the result, if the product is summed in a wider one.
    dtype: DType | None = None

    @property
    def is_empty(self) -> bool:
        return self.bias is None and not self.steps

    def __call__(self, y: jax.Array) -> jax.Array:
        y = y if self.bias is None else y + self.bias
        y = y.astype(self.dtype or y.dtype)
        for step in self.steps:
            y = step.apply(y) if step.apply else y + cast(jax.Array, self.residual)
        return y

    def split(self) -> tuple["Epilogue", "Epilogue"]:
        """The bias and the linear steps that follow it; and the rest."""
        count = len([*takewhile(lambda step: step.is_linear, self.steps)])
        return replace(self, steps=self.steps[:count]), self.after(count)

    def after(self, count: int) -> "Epilogue":
        """What is left once the bias and so many steps are done."""
        return replace(self, bias=None, steps=self.steps[count:])


class Activation(NamedTuple):
    """The job of one step on its own, as a derivative takes it."""

    x: jax.Array
    step: EpilogueStep
