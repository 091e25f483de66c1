"""The least and the greatest value of a formula, over all values of its counts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.sizes.expressions import Dim, Size
from onnx2jax.sizes.intervals import Interval, cells, enclosure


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
