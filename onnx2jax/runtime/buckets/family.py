"""The padded programs of one stage, for the calls that differ only in their sizes."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from onnx2jax.padding import NoRule, Solution
from onnx2jax.runtime.buckets import ladders, programs
from onnx2jax.runtime.buckets.ladders import Ladder
from onnx2jax.runtime.buckets.layout import Cell, History, Layout, Numbers
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.request import Request

# Calls in one cell may need different programs, as on the two sides of an If.
_MOST_VARIANTS = 4
# A call that must wait for a compile has up to this many smaller buckets compiled beside its own,
_MOST_COMPANIONS = 3
# if its program's tensors hold this many elements. Padding costs a smaller one next to nothing.
_WORTH_COMPANIONS = 1 << 22


class Served(NamedTuple):
    key: Hashable
    cell: Cell
    program: Program
    solution: Solution


@dataclass(eq=False)
class Family:
    cache: CompileCache[Program]
    #: For each number: the names of its dimension, the first of which is the file's if it has one.
    names: list[tuple[str, ...]]
    #: The numbers that are padded from the first call, and the user's buckets for any.
    forced: frozenset[int]
    chosen: dict[int, tuple[int, ...]]
    history: History = field(default_factory=History)
    #: The numbers that cannot be padded, each with the reason.
    rigid: dict[int, str] = field(default_factory=dict)
    #: How long each program took to make, by its cell and its key.
    seconds: dict[tuple[Cell, Hashable], float] = field(default_factory=dict)
    #: The time that each cell's own program would have saved so far.
    lost: dict[Cell, float] = field(default_factory=dict)
    #: How often the latest padded calls had each shape, and the keys of those that were frequent.
    recent: Counter[Numbers] = field(default_factory=Counter)
    promoted: set[Hashable] = field(default_factory=set)

    def serving(self, numbers: Numbers) -> Served | None:
        """The cheapest compiled program that serves these sizes."""
        for cell, key in sorted(self.seconds.copy(), key=lambda pair: volume(pair[0])):
            if (program := self.cache.peek(key)) is None:
                self.seconds.pop((cell, key), None)
            elif served := _served(key, cell, program, numbers):
                return served
        return None

    def cell(self, history: History, ladder: Ladder, also: Collection[int] = ()) -> Cell:
        varied = history.varied() if len(history.first) > 2 or self.forced else ()
        places = {*self.forced, *varied, *also} - self.rigid.keys()
        names = [names[0] if names else None for names in self.names]
        return history.cell(places, names, lambda place, n: self._ladder(place, ladder)(n))

    def build(
        self, request: Request, layout: Layout, choose: Callable[[], Cell], history: History | None
    ) -> Served | None:
        """Compile for the cell that `choose` gives. With a history, for smaller ones too."""
        while (cell := choose()).symbols:
            try:
                return self._build(request, layout, cell, history)
            except NoRule as obstacle:
                # A symbol past the cell's own is a count that the program would have computed.
                blamed = [p for i, p in enumerate(cell.symbols) if i in obstacle.symbols]
                places = itertools.chain(*(blamed or cell.symbols))
                self.rigid.update(dict.fromkeys(places, str(obstacle)))
            except Exception:  # the exact program reports what is wrong, or else it answers
                return None
        return None

    def _build(
        self, request: Request, layout: Layout, cell: Cell, history: History | None
    ) -> Served | None:
        hints = cell.values(layout.numbers)
        assert hints is not None
        for variant in range(_MOST_VARIANTS):
            key, started = (layout.family, cell, variant), time.perf_counter()

            def compiled(variant: int = variant) -> Program:
                draft = programs.drafted(request, layout, cell, hints, variant)
                if history is None or variant:
                    return draft.compiled()
                return self._with_companions(request, layout, cell, draft, history)

            program = self.cache.get(key, compiled)
            self.seconds.setdefault((cell, key), time.perf_counter() - started)
            if served := _served(key, cell, program, layout.numbers):
                return served
        return None

    def _with_companions(
        self, request: Request, layout: Layout, cell: Cell, draft: programs.Draft, history: History
    ) -> Program:
        """XLA compiles each program in a thread while Python traces the next."""
        formulas = draft.trace.formulas
        if formulas is None or formulas.work < _WORTH_COMPANIONS:
            return draft.compiled()
        info, built = self.cache.info(), {known for known, _ in self.seconds.copy()}
        cells = (x for x in self._below(cell, history) if x not in built)
        wanted = (x for x in cells if formulas.solve(x.capacities))
        room = max(min(_MOST_COMPANIONS, info.maxsize - info.currsize - 1), 0)
        with ThreadPoolExecutor(1 + _MOST_COMPANIONS) as pool:
            wide = jax.enable_x64(True)
            own = pool.submit(wide(draft.compiled))
            for other in itertools.islice(wanted, room):
                started = time.perf_counter()
                try:
                    traced = programs.drafted(request, layout, other, other.capacities, 0)
                except Exception:  # nothing depends on it
                    continue
                pool.submit(wide(self._keep), (layout.family, other, 0), other, traced, started)
        program: Program = own.result()
        return program

    def _keep(self, key: Hashable, cell: Cell, draft: programs.Draft, started: float) -> None:
        self.cache.get(key, draft.compiled)
        self.seconds[cell, key] = time.perf_counter() - started

    def _below(self, cell: Cell, history: History) -> Iterator[Cell]:
        """The smaller cells that later calls are likely to fall in, from the largest down."""
        choices = []
        for (place, *_), capacity in zip(cell.symbols, cell.capacities, strict=True):
            low, high = history.low[place], history.high[place]
            low = max(low - (high - low) // 2, low // 2, capacity // 4)
            choices.append([*ladders.rungs(self._ladder(place, ladders.coarse), low, capacity)])
        # With many symbols, the combinations are too many for any few of them to matter.
        combinations = itertools.product(*choices) if math.prod(map(len, choices)) <= 64 else ()
        cells = sorted(map(cell.with_capacities, combinations), key=volume, reverse=True)
        return (other for other in cells if other != cell)

    def _ladder(self, place: int, ladder: Ladder) -> Ladder:
        return ladders.chosen(self.chosen[place], ladder) if place in self.chosen else ladder


def volume(cell: Cell) -> float:
    """The logarithm of the product of its sizes, which orders the cells of one family."""
    return sum(math.log(max(limit, 1)) for limit in cell.limits)


def _served(key: Hashable, cell: Cell, program: Program, numbers: Numbers) -> Served | None:
    values = cell.values(numbers)
    solution = program.formulas and values is not None and program.formulas.solve(values)
    return Served(key, cell, program, solution) if solution else None
