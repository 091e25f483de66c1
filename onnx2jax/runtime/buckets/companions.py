"""Choosing the few smaller buckets that save most, if later calls spread like the earlier ones."""

import itertools
import math
from collections.abc import Iterable, Iterator

from onnx2jax.padding import Formulas
from onnx2jax.runtime.buckets import ladders
from onnx2jax.runtime.buckets.layout import Cell, History, Numbers

_MOST_CANDIDATES = 200
_LEAST_SAVING = 0.04  # of all calls' work


def companions(
    cell: Cell, held: Iterable[Cell], history: History, formulas: Formulas
) -> Iterator[Cell]:
    """The best comes first. `formulas` are those of the program for `cell`."""
    axes = [
        _widths(history.low[place], history.high[place], capacity)
        for (place, *_), capacity in zip(cell.symbols, cell.capacities, strict=True)
    ]
    if math.prod(map(len, axes)) > _MOST_CANDIDATES:
        return
    points = list(itertools.product(*axes))
    odds = {at: math.prod(axis[n] for axis, n in zip(axes, at, strict=True)) for at in points}
    work = {at: formulas.work(at) for at in points}
    costs = dict.fromkeys(points, formulas.work(cell.capacities))

    def lowered(to: Numbers, by: int) -> dict[Numbers, int]:
        covered = (at for at in points if all(a <= b for a, b in zip(at, to, strict=True)))
        return costs | {at: min(costs[at], by) for at in covered}

    def total(costs: dict[Numbers, int]) -> int:
        return sum(odds[at] * costs[at] for at in points)

    for other in held:
        if other.symbols == cell.symbols and other.with_capacities(cell.capacities) == cell:
            costs = lowered(other.capacities, formulas.work(other.capacities))
    candidates = [at for at in points if formulas.solve(at)]
    while candidates:
        best = min(candidates, key=lambda at: total(lowered(at, work[at])))
        if total(better := lowered(best, work[best])) > (1 - _LEAST_SAVING) * total(costs):
            return
        costs = better
        yield cell.with_capacities(best)


def _widths(low: int, high: int, capacity: int) -> dict[int, int]:
    """The likely buckets of an axis, each with the number of sizes that it takes."""
    low = min(max(low - (high - low), low // 2, capacity // 8), capacity)
    rungs = [min(rung, capacity) for rung in ladders.rungs(ladders.fine, low, capacity)]
    return {rung: rung - below for below, rung in itertools.pairwise([low - 1, *rungs])}
