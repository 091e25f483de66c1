"""A request's sizes as a flat list of numbers, and how they have varied from call to call."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx2jax.lowering.values import is_host_only
from onnx2jax.padding import LONGEST
from onnx2jax.runtime import keys
from onnx2jax.runtime.request import Request

Numbers = tuple[int, ...]

_MOST_ITEMS = 16
_GROWING = 4  # calls in a row, each larger than the last


class Layout(NamedTuple):
    #: Equal for the requests that differ in their numbers alone.
    family: Hashable
    #: The sizes of the arrays' axes, and then the items of the inputs that hold sizes.
    numbers: Numbers
    arrays: dict[str, Any]
    sized: dict[str, Any]
    #: The inputs that a padded program is made for, as an exact one is.
    others: dict[str, Any]

    @staticmethod
    def of(request: Request) -> "Layout | None":
        """None if some input cannot be an argument of a program."""
        stage = request.stage
        arrays, sized, others = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        for name in stage.graph.inputs:
            is_fixed = name in request.fixed
            x = request.fixed[name] if is_fixed else request.traced[name]
            decides = is_fixed and (name in stage.deciding or name in stage.needed)
            if not hasattr(x, "shape") or is_host_only(x):
                if not (is_fixed or x is None):
                    return None
                others[name] = x
            elif (
                is_fixed
                and x.dtype.kind == "i"
                and x.size <= (_MOST_ITEMS if decides else x.ndim == 0)
            ):
                sized[name] = x
            elif decides or (is_fixed and x.ndim == 0 and x.dtype == bool):
                others[name] = x
            else:
                arrays[name] = x
        family = (
            stage.graph,
            request.target,
            *((name, x.ndim, x.dtype) for name, x in arrays.items()),
            *((name, keys.form(x)) for name, x in sized.items()),
            *((name, keys.content(x)) for name, x in others.items()),
        )
        sizes = [size for x in arrays.values() for size in x.shape]
        items = [item for x in sized.values() for item in x.ravel().tolist()]
        return Layout(family, (*sizes, *items), arrays, sized, others)

    @property
    def places(self) -> list[tuple[str, int | None]]:
        """For each number its input, and its axis unless it is an item."""
        axes = [(name, axis) for name, x in self.arrays.items() for axis in range(x.ndim)]
        return [*axes, *((name, None) for name, x in self.sized.items() for _ in range(x.size))]


class Cell(NamedTuple):
    """The requests of one family that a padded program takes."""

    #: For each symbol, the places of the numbers that it stands for.
    symbols: tuple[tuple[int, ...], ...]
    #: The largest value of each such number, and the only value of each other.
    limits: Numbers

    @property
    def capacities(self) -> Numbers:
        return tuple(self.limits[places[0]] for places in self.symbols)

    def with_capacities(self, capacities: Sequence[int]) -> "Cell":
        limits = list(self.limits)
        for places, capacity in zip(self.symbols, capacities, strict=True):
            for place in places:
                limits[place] = capacity
        return Cell(self.symbols, tuple(limits))

    def values(self, numbers: Numbers) -> Numbers | None:
        """Those of the symbols, or None if the numbers lie outside the cell."""
        values = tuple(numbers[places[0]] for places in self.symbols)
        fits = all(0 <= x <= most for x, most in zip(values, self.capacities, strict=True))
        return values if fits and self.with_capacities(values).limits == numbers else None


@dataclass(frozen=True)
class History:
    """The calls of one family that have succeeded."""

    #: The first few distinct ones.
    first: tuple[Numbers, ...] = ()
    last: Numbers = ()
    low: Numbers = ()
    high: Numbers = ()
    #: Equal for two numbers that have always been equal.
    twins: Numbers = ()
    #: How many times in a row the numbers have grown, and none has shrunk.
    rises: int = 0
    #: The call before those.
    before_rises: Numbers = ()

    def after(self, numbers: Numbers) -> "History":
        if not self.first:
            return History((numbers,), numbers, numbers, numbers, numbers, 0, numbers)
        if numbers == self.last:
            return self
        is_new = len(self.first) < 3 and numbers not in self.first
        labels: dict[tuple[int, int], int] = {}
        pairs = zip(self.twins, numbers, strict=True)
        grew = all(new >= old for new, old in zip(numbers, self.last, strict=True))
        return History(
            (*self.first, numbers) if is_new else self.first,
            numbers,
            tuple(map(min, self.low, numbers)),
            tuple(map(max, self.high, numbers)),
            tuple(labels.setdefault(pair, len(labels)) for pair in pairs),
            self.rises + 1 if grew else 0,
            self.before_rises if grew else numbers,
        )

    @property
    def is_growing(self) -> bool:
        return self.rises >= _GROWING

    def varied(self) -> set[int]:
        return {place for place, low in enumerate(self.low) if low != self.high[place]}

    def rising(self) -> set[int]:
        return {place for place, old in enumerate(self.before_rises) if old != self.last[place]}

    def cell(
        self, places: Collection[int], names: Sequence[Hashable], limit: Callable[[int, int], int]
    ) -> Cell:
        """The cell of the last call, in which the numbers at `places` may vary.

        `limit(place, number)` chooses a bucket. Until a number has varied, only its name shows
        which others it goes with.
        """
        groups, limits, varied = defaultdict(list), list(self.last), self.varied()
        for place in sorted(places):
            number = self.last[place]
            if 0 <= number < LONGEST and (bucket := limit(place, number)) > (number == 1):
                limits[place] = bucket
                groups[self.twins[place], bucket, place in varied or names[place]].append(place)
        return Cell(tuple(map(tuple, groups.values())), tuple(limits))
