"""Interval arithmetic, on many cells at once. A cell gives each count a range of its values."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from onnx2jax.dtypes import DType, NDArray
from onnx2jax.sizes.expressions import Dim, Size
from onnx2jax.sizes.formulas import divide, maximum, minimum, rounded_down, select
from onnx2jax.sizes.polynomials import Polynomial

_EXACT = 2.0**53 - 1  # float64 holds every integer up to this
_MONOTONE: set[Callable[..., Any]] = {
    operator.add,
    operator.sub,
    operator.mul,
    divide,
    maximum,
    minimum,
}
_MONOTONE |= {operator.lt, operator.le, operator.gt, operator.ge, rounded_down}


@dataclass(frozen=True)
class Interval:
    """In each cell, the value lies from `low` to `high`. If one is infinite it may also be NaN."""

    low: NDArray
    high: NDArray

    @staticmethod
    def around(*values: Any) -> "Interval":
        low, high = (np.asarray(reduce(f, values), np.float64) for f in (np.minimum, np.maximum))
        low = np.where(low >= -_EXACT, np.minimum(low, _EXACT), -np.inf)
        return Interval(low, np.where(high <= _EXACT, np.maximum(high, -_EXACT), np.inf))

    def __add__(self, other: Any) -> "Interval":
        other = _interval(other)
        return Interval.around(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Any) -> "Interval":
        other = _interval(other)
        return Interval.around(*(a * b for a in self.ends for b in other.ends))

    __radd__, __rmul__ = __add__, __mul__

    @property
    def ends(self) -> tuple[NDArray, NDArray]:
        return self.low, self.high

    def nearest(self, value: float) -> NDArray:
        return np.asarray(np.clip(value, self.low, self.high))


def cells(limits: Sequence[int], budget: int) -> list[Interval]:
    """About `budget` cells that cover counts from 0 to these limits: each count's range in each.

    If the budget allows, a cell is one value of each count. Else the ranges grow geometrically,
    since formulas change their behaviour near 0, and a quotient depends on relative widths.
    """
    edges: dict[int, NDArray] = {}
    for index in np.argsort(limits).tolist():
        limit, share = limits[index], int(budget ** (1 / (len(limits) - len(edges))))
        starts = np.arange(limit + 1) if limit < share else np.geomspace(1, limit, share - 1)
        edges[index] = np.unique(np.concatenate([[0], starts.round(), [limit + 1]]))
        budget //= len(edges[index]) - 1
    ordered, stride, ranges = [edges[index] for index in range(len(limits))], 1, []
    numbers = np.arange(math.prod(len(x) - 1 for x in ordered))
    for x in (x.astype(np.float64) for x in ordered):
        at, stride = numbers // stride % (len(x) - 1), stride * (len(x) - 1)
        ranges.append(Interval(x[at], x[at + 1] - 1))
    return ranges


def enclosure(
    function: Callable[..., Any], operands: Sequence[Any], types: Sequence[DType], dtype: DType
) -> Interval:
    """Of a function whose operands are intervals or numbers of these types, and its result."""
    with np.errstate(all="ignore"):
        if isinstance(function, Polynomial):
            return _interval(function(*operands))
        if function in _OF_INTEGERS and all(x.kind != "f" for x in types):
            return _OF_INTEGERS[function](*map(_interval, operands))
        return _by_corners(function, operands, types, dtype)


def _by_corners(
    function: Callable[..., Any], operands: Sequence[Any], types: Sequence[DType], dtype: DType
) -> Interval:
    """Any function is known where its operands are, and a monotone one is extreme at a corner."""
    is_monotone = function in _MONOTONE
    if hasattr(function, "is_monotone"):
        is_monotone = function.is_monotone(*map(_interval, operands))
    known, choices = np.array(True), []
    for x, given in zip(operands, types, strict=True):
        if not isinstance(x, Interval):
            choices.append([x])
            continue
        known = known & np.isfinite(x.high - x.low) & (is_monotone | (x.low == x.high))
        # It may turn or jump at zero, as Abs and Div do.
        corners = [*x.ends, x.nearest(0)] if np.any(is_monotone) else [x.low]
        choices.append([y.astype(np.float64 if given.kind == "f" else np.int64) for y in corners])
    found = Interval.around(*(function(*corner) for corner in itertools.product(*choices)))
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return Interval(np.where(known, found.low, low), np.where(known, found.high, high))


def _interval(x: Any) -> Interval:
    return x if isinstance(x, Interval) else Interval.around(float(x))


def _quotient(a: Interval, b: Interval) -> Interval:
    divisors = [np.where(y == 0, 1, y) for y in (*b.ends, b.nearest(-1), b.nearest(1))]
    return Interval.around(*(x // y for x in a.ends for y in divisors))


def _remainder(a: Interval, b: Interval) -> Interval:
    is_even = (b.low == b.high) & (a.low // b.low == a.high // b.low)
    low = np.where(is_even, a.low % b.low, np.minimum(b.low + 1, 0))
    return Interval.around(low, np.where(is_even, a.high % b.low, np.maximum(b.high - 1, 0)))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval.around(
        (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (a.high >= b.low)
    )


def _chosen(condition: Interval, a: Interval, b: Interval) -> Interval:
    pairs = zip(a.ends, b.ends, strict=True)
    return Interval.around(*(np.where(c > 0, x, y) for x, y in pairs for c in condition.ends))


_OF_INTEGERS: dict[Callable[..., Any], Callable[..., Interval]] = {
    operator.mul: operator.mul,
    operator.floordiv: _quotient,
    operator.mod: _remainder,
    operator.eq: _equal,
    operator.ge: lambda a, b: Interval.around(a.low >= b.high, a.high >= b.low),
    maximum: lambda a, b: Interval(*map(np.maximum, a.ends, b.ends)),
    minimum: lambda a, b: Interval(*map(np.minimum, a.ends, b.ends)),
    select: _chosen,
}


@dataclass
class Ranges:
    """The formulas over one set of counts. Each is enclosed once, in the same cells."""

    places: Sequence[Dim]
    #: The greatest value of each count, by its place.
    limits: Mapping[int, int]
    budget: int
    _found: dict[int, Interval] = field(init=False)

    def __post_init__(self) -> None:
        ranges = cells([*self.limits.values()], self.budget)
        self._found = dict(zip(self.limits, ranges, strict=True))

    def of(self, size: Size, facts: Iterable[Size]) -> tuple[float, float]:
        """Bounds that hold wherever the facts do. They are crossed if that is nowhere."""
        possible, (low, high) = self._possible(facts), self._enclosed(size).ends
        return low.min(where=possible, initial=np.inf), high.max(where=possible, initial=-np.inf)

    def points(
        self, sizes: Sequence[Dim], facts: Iterable[Size]
    ) -> Iterator[tuple[list[int], list[Dim]]]:
        """The counts that the facts allow, each with the sizes then. Every cell must be a point."""

        def at(size: Dim, cell: int) -> Dim:
            if not isinstance(size, Size):
                return size
            return size.samples.dtype.type(self._enclosed(size).low[cell]).item()

        for cell in np.flatnonzero(self._possible(facts)).tolist():
            yield [at(self.places[x], cell) for x in self.limits], [at(x, cell) for x in sizes]

    def _possible(self, facts: Iterable[Size]) -> NDArray:
        possible = np.ones(self._found[next(iter(self.limits))].low.shape, bool)
        for fact in facts:
            if fact.roots <= self.limits.keys():
                possible &= self._enclosed(fact).high > 0
        return possible

    def _enclosed(self, size: Size) -> Interval:
        if size.place not in self._found and size.equation:
            operands = [self.places[place] for place in size.equation.operands]
            self._found[size.place] = enclosure(
                size.equation.function,
                [self._enclosed(x) if isinstance(x, Size) else x for x in operands],
                [np.result_type(x.samples if isinstance(x, Size) else x) for x in operands],
                size.samples.dtype,
            )
        return self._found[size.place]
