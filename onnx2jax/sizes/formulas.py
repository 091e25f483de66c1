"""What a padded program needs from the host in each call: its sizes, guards and cost."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import DType, NDArray

#: The places of some sizes that are multiplied.
Term: TypeAlias = tuple[int, ...]


class Cost(NamedTuple):
    #: In all the tensors whose sizes vary, and in the largest of them.
    elements: int
    largest: int
    #: In matrix products and their like, which do more work than their tensors show.
    multiplications: int


@dataclass
class CostModel:
    """For each measure of a `Cost`, its terms with their coefficients."""

    elements: Counter[Term] = field(default_factory=Counter)
    largest: Counter[Term] = field(default_factory=Counter)
    multiplications: Counter[Term] = field(default_factory=Counter)
    #: The capacity of each size, by its place.
    capacities: dict[int, int] = field(default_factory=dict)

    def add_tensor(self, term: Term, coefficient: int) -> None:
        self.elements[term] += coefficient
        self.largest[term] = max(self.largest[term], coefficient)

    def add(self, other: "CostModel", times: int) -> None:
        """Work that is repeated takes no more memory."""
        self.elements.update({term: n * times for term, n in other.elements.items()})
        self.multiplications.update({term: n * times for term, n in other.multiplications.items()})
        self.largest |= other.largest
        self.capacities |= other.capacities

    def at(self, numbers: Sequence[Any] | Mapping[int, Any]) -> Cost:
        """With these values in the places."""

        def values(terms: Counter[Term]) -> Iterator[int]:
            for term, coefficient in terms.items():
                yield coefficient * math.prod([max(numbers[place] or 0, 1) for place in term])

        largest = max(values(self.largest), default=0)
        return Cost(sum(values(self.elements)), largest, sum(values(self.multiplications)))


class Equation(NamedTuple):
    """`function` of some places' values. Without a `result` it is a guard, and must be true."""

    result: int | None
    function: Callable[..., Any]
    operands: tuple[int, ...]


class Table(NamedTuple):
    """An array that the host computes from some places, and that the program reads from `start`."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    start: int
    shape: tuple[int, ...]
    dtype: DType


class TrueSizes(NamedTuple):
    #: The tables, end to end, as int32.
    tables: NDArray
    #: The true shape of each padded output.
    shapes: dict[str, tuple[int, ...]]
    #: The outputs that hold sizes.
    values: dict[str, NDArray]


@dataclass(frozen=True)
class Formulas:
    """Each number has a place in a list, whose first entries are the symbols."""

    constants: Sequence[Any]
    equations: Sequence[Equation]
    tables: Sequence[Table]
    #: How many int32 values the tables fill, and how many the program takes.
    used: int
    capacity: int
    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, tuple[NDArray, DType]]
    costs: CostModel

    @cached_property
    def padded_cost(self) -> Cost:
        """That of the program itself, in which each size is at its capacity."""
        return self.costs.at(self.costs.capacities)

    def work(self, symbols: Sequence[int]) -> int:
        """How many elements a program of exactly these sizes would make. It stands for its time."""
        return self.cost(symbols).elements

    def cost(self, symbols: Sequence[int]) -> Cost:
        """That of a program of exactly these sizes."""
        numbers = [*symbols, *self.constants[len(symbols) :]]
        with suppress(ArithmeticError, ValueError):
            for result, function, operands in self.equations:
                if result is not None:
                    numbers[result] = function(*[numbers[place] for place in operands])
        return self.costs.at(numbers)

    def evaluate(self, symbols: Sequence[int]) -> TrueSizes | None:
        """None if the program does not serve these sizes."""
        numbers = [*symbols, *self.constants[len(symbols) :]]
        try:
            for result, function, operands in self.equations:
                value = function(*[numbers[place] for place in operands])
                if result is not None:
                    numbers[result] = value
                elif not value:
                    return None
            packed = self._packed(numbers)
        except (ArithmeticError, ValueError):
            return None
        shapes = {name: tuple(numbers[i] for i in places) for name, places in self.shapes.items()}
        values = {
            name: np.array([numbers[i] for i in places.flat], dtype).reshape(places.shape)
            for name, (places, dtype) in self.values.items()
        }
        return TrueSizes(packed, shapes, values)

    def _packed(self, numbers: list[Any]) -> NDArray:
        packed = np.zeros(self.capacity, np.int32)
        for function, operands, start, shape, dtype in self.tables:
            table = np.asarray(function(*[numbers[place] for place in operands]), dtype)
            if table.shape != shape:
                table = np.pad(table, [(0, b - a) for a, b in zip(table.shape, shape, strict=True)])
            flat = table.reshape(-1).view(np.int32)
            packed[start : start + flat.size] = flat
        return packed


# Plain arithmetic, which suits numbers and both kinds of array.
def maximum(a: Any, b: Any) -> Any:
    return a * (a >= b) + b * (a < b)


def minimum(a: Any, b: Any) -> Any:
    return a * (a <= b) + b * (a > b)


def select(condition: Any, a: Any, b: Any) -> Any:
    return a * (condition != 0) + b * (condition == 0)


def divide(a: Any, b: Any) -> Any:
    if isinstance(a, jax.Array):  # XLA would multiply by a reciprocal, and miss a whole quotient
        b = lax.optimization_barrier(jnp.asarray(b))
    return a / b


def rounded_down(x: Any) -> Any:
    whole = (jnp if isinstance(x, jax.Array) else np).floor(x).astype(int)
    return whole.item() if isinstance(whole, np.generic) else whole


def identity(x: Any) -> Any:
    return x


def listed(*items: Any) -> Any:
    return items
