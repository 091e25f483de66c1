"""The padded programs of one stage, for the calls that differ only in their sizes."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2jax.padding import Formulas, NoRule, Solution
from onnx2jax.runtime.buckets import ladders, programs
from onnx2jax.runtime.buckets.companions import companions
from onnx2jax.runtime.buckets.ladders import Ladder
from onnx2jax.runtime.buckets.layout import Cell, History, Layout, Numbers
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.target import with_these_settings
from onnx2jax.support.background import Threads

# Calls in one cell may need different programs, as on the two sides of an If.
_MOST_VARIANTS = 4
# A bucket is widened if that at most multiplies its work by this, or leaves it slight.
_WIDEST, _SLIGHT_WORK = 3, 1 << 20
# A call that must wait for a compile has up to this many smaller buckets compiled beside its own,
_MOST_COMPANIONS = 3
# if its program's tensors hold this many elements. Padding costs a smaller one next to nothing.
_WORTH_COMPANIONS = 1 << 22
# With this many nodes a compile takes seconds, so the next larger bucket is compiled ahead too.
_WORTH_A_SPARE = 200


class Cost(NamedTuple):
    work: int  # of a call
    seconds: float  # of tracing and compiling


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
    #: The programs, by their cells and their keys in the cache.
    held: dict[tuple[Cell, Hashable], Cost] = field(default_factory=dict)
    #: For a cell without a program of its own: the work in one, and the time it would have saved.
    works: dict[Cell, int] = field(default_factory=dict)
    lost: dict[Cell, float] = field(default_factory=dict)
    #: How often the latest padded calls had each shape, and the keys of those that were frequent.
    recent: Counter[Numbers] = field(default_factory=Counter)
    promoted: set[Hashable] = field(default_factory=set)

    def serving(self, numbers: Numbers) -> Served | None:
        """The cheapest compiled program that serves these sizes."""
        for (cell, key), _ in sorted(self.held.copy().items(), key=lambda item: item[1]):
            if (program := self.cache.peek(key)) is None:
                self.held.pop((cell, key), None)
            elif served := _served(key, cell, program, numbers):
                return served
        return None

    def cell(self, history: History, ladder: Ladder, also: Collection[int] = ()) -> Cell:
        varied = history.varied() if len(history.first) > 2 or self.forced else ()
        places = {*self.forced, *varied, *also} - self.rigid.keys()
        names = [names[0] if names else None for names in self.names]
        return history.cell(places, names, lambda place, n: self._ladder(place, ladder)(n))

    def cell_for_all(self, history: History) -> Cell:
        """The last call's, widened to the largest sizes seen if that costs little more."""
        own = self.cell(history, ladders.coarse)
        highs = (ladders.coarse(history.high[place]) for place, *_ in own.symbols)
        wide = own.with_capacities([*highs])
        alike = (key for cell, key in self.held.copy() if cell.symbols == own.symbols)
        program = next(filter(None, map(self.cache.peek, alike)), None)
        if program is None or program.formulas is None:
            is_cheap = math.prod(wide.capacities) <= _WIDEST * math.prod(own.capacities)
        else:
            is_cheap = _costs_little_more(wide, own, program.formulas)
        return wide if is_cheap else own

    def build(
        self, request: Request, layout: Layout, choose: Callable[[], Cell], history: History | None
    ) -> Served | None:
        """Compile for the cell that `choose` gives. With a history, for its neighbours too."""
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
                return self._with_companions(request, layout, cell, hints, draft, history)

            program = self._keep(key, cell, compiled, started)
            if served := _served(key, cell, program, layout.numbers):
                return served
        return None

    def _with_companions(
        self,
        request: Request,
        layout: Layout,
        cell: Cell,
        hints: Numbers,
        draft: programs.Draft,
        history: History,
    ) -> Program:
        """XLA compiles each program in a thread while Python traces the next."""
        formulas, info = draft.trace.formulas, self.cache.info()
        assert formulas is not None
        others: list[tuple[Cell, Numbers]] = []  # each with sizes that it must serve
        if formulas.work(cell.capacities) >= _WORTH_COMPANIONS:
            held = [other for other, _ in self.held.copy()]
            smaller = itertools.islice(companions(cell, held, history, formulas), _MOST_COMPANIONS)
            others += [(other, other.capacities) for other in smaller]
        spare = cell.with_capacities([ladders.coarse(size + 1) for size in cell.capacities])
        is_slow = len(request.module.graph.nodes) >= _WORTH_A_SPARE
        if is_slow and _costs_little_more(spare, cell, formulas):
            others.append((spare, hints))
        if not (others := others[: max(info.maxsize - info.currsize - 1, 0)]):
            return draft.compiled()
        with Threads() as pool:
            own = pool.submit(with_these_settings(draft.compiled))
            for other, sizes in others:
                started = time.perf_counter()
                with suppress(Exception):  # nothing depends on it
                    traced = programs.drafted(request, layout, other, sizes, 0)
                    key = layout.family, other, 0
                    pool.submit(
                        with_these_settings(self._keep), key, other, traced.compiled, started
                    )
        return own.result()

    def _keep(
        self, key: Hashable, cell: Cell, build: Callable[[], Program], started: float
    ) -> Program:
        program = self.cache.get(key, build)
        assert program.formulas is not None
        cost = Cost(program.formulas.work(cell.capacities), time.perf_counter() - started)
        self.held.setdefault((cell, key), cost)
        return program

    def _ladder(self, place: int, ladder: Ladder) -> Ladder:
        return ladders.chosen(self.chosen[place], ladder) if place in self.chosen else ladder


def _costs_little_more(wide: Cell, cell: Cell, formulas: Formulas) -> bool:
    most = max(_WIDEST * formulas.work(cell.capacities), _SLIGHT_WORK)
    return formulas.work(wide.capacities) <= most


def _served(key: Hashable, cell: Cell, program: Program, numbers: Numbers) -> Served | None:
    values = cell.values(numbers)
    solution = program.formulas and values is not None and program.formulas.solve(values)
    return Served(key, cell, program, solution) if solution else None
