"""What a padded program needs from the host in each call: its true sizes, and its guards."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnx2jax.dtypes import DType, NDArray
from onnx2jax.sizes.costs import Cost, CostModel


class Step(NamedTuple):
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


class Solution(NamedTuple):
    #: The tables, end to end, as int32.
    words: NDArray
    #: The true shape of each padded output.
    shapes: dict[str, tuple[int, ...]]
    #: The outputs that hold sizes.
    values: dict[str, NDArray]


@dataclass(frozen=True)
class Formulas:
    """Each number has a place in a list, whose first entries are the symbols."""

    constants: Sequence[Any]
    steps: Sequence[Step]
    tables: Sequence[Table]
    #: How many words the tables fill, and how many the program takes.
    used: int
    room: int
    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, tuple[NDArray, DType]]
    costs: CostModel

    @cached_property
    def padded_cost(self) -> Cost:
        """That of the program itself, in which each size takes all of its room."""
        return self.costs.at(self.costs.capacities)

    def work(self, symbols: Sequence[int]) -> int:
        """How many elements a program of exactly these sizes would make. It stands for its time."""
        return self.cost(symbols).elements

    def cost(self, symbols: Sequence[int]) -> Cost:
        """That of a program of exactly these sizes."""
        numbers = [*symbols, *self.constants[len(symbols) :]]
        with suppress(ArithmeticError, ValueError):
            for result, function, operands in self.steps:
                if result is not None:
                    numbers[result] = function(*[numbers[place] for place in operands])
        return self.costs.at(numbers)

    def solve(self, symbols: Sequence[int]) -> Solution | None:
        """None if the program does not serve these sizes."""
        numbers = [*symbols, *self.constants[len(symbols) :]]
        try:
            for result, function, operands in self.steps:
                value = function(*[numbers[place] for place in operands])
                if result is not None:
                    numbers[result] = value
                elif not value:
                    return None
            words = self._words(numbers)
        except (ArithmeticError, ValueError):
            return None
        shapes = {name: tuple(numbers[i] for i in places) for name, places in self.shapes.items()}
        values = {
            name: np.array([numbers[i] for i in places.flat], dtype).reshape(places.shape)
            for name, (places, dtype) in self.values.items()
        }
        return Solution(words, shapes, values)

    def _words(self, numbers: list[Any]) -> NDArray:
        words = np.zeros(self.room, np.int32)
        for function, operands, start, shape, dtype in self.tables:
            table = np.asarray(function(*[numbers[place] for place in operands]), dtype)
            if table.shape != shape:
                table = np.pad(table, [(0, b - a) for a, b in zip(table.shape, shape, strict=True)])
            flat = table.reshape(-1).view(np.int32)
            words[start : start + flat.size] = flat
        return words
