"""The sizes of one trace, as formulas over a few symbols, and their values in the program."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.ir import Node
from onnx2jax.ir.views import View
from onnx2jax.sizes.expressions import Dim, NoRule, Size, check_int32, is_data_dependent
from onnx2jax.sizes.formulas import Table, identity

Checks = list[tuple[Node | None, jax.Array]]


@dataclass(eq=False)
class ShapeEnv(ABC):
    """Every number has a place in a list. A subclass draws the conclusions about them."""

    #: Whether a call that fails a check goes to another program. If not, it is an error.
    can_fall_back: ClassVar[bool]

    #: The program's argument that holds the tables.
    argument: jax.Array | None = None
    #: As in `PaddedInputs`.
    buffers: Mapping[str, View] = field(default_factory=dict)
    places: list[Dim] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    used: int = 0
    #: What must be true as the program runs, for it to be right.
    checks: Checks = field(default_factory=list)
    #: The places of the counts whose capacity is a bound from the user.
    bounded: set[int] = field(default_factory=set)
    node: Node | None = None  # the one being traced
    _values: dict[int, jax.Array] = field(default_factory=dict)

    @abstractmethod
    def count(self, value: jax.Array, most: int, flags: object = None) -> Dim:
        """A size from 0 to `most` that the program computes, perhaps by counting true `flags`."""

    @abstractmethod
    def apply(self, function: Callable[..., Any], *operands: Dim) -> Dim:
        """`function` of the operands. It must take numbers, NumPy arrays and JAX arrays."""

    @abstractmethod
    def simplified(self, size: Size) -> Dim:
        """A number if it is one, and else the size that stands for it."""

    @abstractmethod
    def agree(self, a: Dim, b: Dim) -> bool:
        """Whether they are always equal. If not, nothing is assumed."""

    @abstractmethod
    def equate(self, a: Dim, b: Dim) -> Dim:
        """Hold the program to their being equal. The result is the plainer of the two."""

    @abstractmethod
    def guard(self, size: Size, value: Dim) -> None:
        """Hold the program to `size` being `value`, which then stands for it."""

    @abstractmethod
    def capacity(self, size: Size) -> int:
        """The length to which an axis of this size is padded."""

    def require(self, condition: Size) -> bool:
        """Hold the program to a condition that a node needs. False if this call fails it."""
        if condition.data_dependent:
            self.guard(condition, True)
        return condition.data_dependent or bool(condition)

    def bounds(self, size: Size) -> tuple[float, float]:
        """Two numbers that it is proved to lie between. They may be infinite."""
        return -math.inf, math.inf

    def assume(self, condition: Size) -> None:
        """Conclusions may rest on this, which is true where it is asked, as within a branch."""
        del condition

    def note_tensor(self, shape: Sequence[Dim]) -> None:
        """The program makes a padded tensor. This is for weighing it against an exact one."""
        del shape

    def note_product(self, *sizes: Dim) -> None:
        """Like `note_tensor`, for as many multiplications as these sizes multiply to."""
        del sizes

    @contextmanager
    def repeating(self, times: Callable[[], Dim]) -> Iterator[None]:
        """What is noted within is done so many `times`, in an exact program too.

        The number is asked for at the end, since a loop's may show only in its body.
        """
        del times
        yield

    def check(self, passed: jax.Array) -> None:
        self.checks.append((self.node, passed))

    def value(self, size: Dim) -> Any:
        """Its value within the program. A data-dependent one has 64 bits, if JAX allows."""
        if not isinstance(size, Size):
            return size
        if size.place not in self._values:
            if size.data_dependent and size.equation:
                operands = (self.value(self.places[place]) for place in size.equation.operands)
                wide = dtypes.canonical(size.samples.dtype)
                self._values[size.place] = size.equation.function(*operands).astype(wide)
            else:
                if (dtype := size.samples.dtype).kind in "iu":
                    check_int32(size.samples[0], [size])  # `Formulas.evaluate` checks other calls'
                    dtype = np.dtype(np.int32)
                self._values[size.place] = self.table(identity, [size], (), dtype)
        return self._values[size.place]

    def traced(self, size: Size) -> Any:
        """Like `value`, but an integer is an int32, as the positions along an axis are."""
        value = self.value(size)
        return (
            value.astype(np.int32)
            if size.data_dependent and not dtypes.is_float(value.dtype)
            else value
        )

    def table(
        self,
        function: Callable[..., Any],
        operands: Sequence[Dim],
        shape: tuple[int, ...],
        dtype: DType,
    ) -> jax.Array:
        """An array that the host computes in each call, and pads to `shape`."""
        if self.argument is None or any(map(is_data_dependent, operands)):
            raise NoRule("needs a table for a size that depends on values", operands)
        wide = np.dtype(np.float32 if dtypes.is_float(dtype) else np.int32)
        stored = dtype if dtype.itemsize >= 4 else wide
        start, width = self.used, stored.itemsize // 4
        self.tables.append(Table(function, tuple(map(self.place, operands)), start, shape, stored))
        self.used += width * math.prod(shape)
        if self.used > self.argument.size:  # the caller traces again, with a longer argument
            return lax.full(shape, 0, dtype)
        part = lax.slice(self.argument, [start], [self.used])
        part = lax.reshape(part, (*shape, width) if width > 1 else shape)
        return lax.convert_element_type(lax.bitcast_convert_type(part, stored), dtype)

    @contextmanager
    def nested(self) -> Iterator[Checks]:
        """For a branch or a loop's body, which no tracer may outlive. It gives their checks."""
        outer = self._values, self.checks
        self._values, self.checks = dict(self._values), []
        try:
            yield self.checks
        finally:
            self._values, self.checks = outer

    def place(self, value: Dim) -> int:
        if isinstance(value, Size):
            return value.place
        self.places.append(value)
        return len(self.places) - 1


def plainness(size: Dim) -> tuple[bool, int]:
    return (size.data_dependent, size.place) if isinstance(size, Size) else (False, -1)
