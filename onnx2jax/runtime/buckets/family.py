"""The padded programs of one stage, for the calls that differ only in their sizes."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2jax.lowering import NeedsHost
from onnx2jax.padding import Cost, Formulas, NoRule, Solution, TooLarge
from onnx2jax.runtime.buckets import ladders, programs, waste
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
_WIDEST = 3
# The same for the room that a growing size gets ahead of time.
_ROOMIEST = 2
# A call that must wait for a compile has up to this many smaller buckets compiled beside its own,
_MOST_COMPANIONS = 3
# if its program's tensors hold this many elements. Padding costs a smaller one next to nothing.
_WORTH_COMPANIONS = 1 << 22
# With this many nodes a compile takes seconds, so the next larger bucket is compiled ahead too.
_WORTH_A_SPARE = 200
_MOST_REFUSED = 256


class Price(NamedTuple):
    work: int  # of a call
    seconds: float  # of tracing and compiling


class Served(NamedTuple):
    key: Hashable
    cell: Cell
    program: Program
    solution: Solution


class Failure(NamedTuple):
    """An error from a padded program. It counts once the exact one has taken the same call."""

    numbers: Numbers
    cell: Cell
    message: str


@dataclass(eq=False)
class Family:
    cache: CompileCache[Program]
    #: For each number: the names of its dimension, the first of which is the file's if it has one.
    names: list[tuple[str, ...]]
    #: The numbers that are padded from the first call, and the user's buckets for any.
    forced: frozenset[int]
    chosen: dict[int, tuple[int, ...]]
    #: The cost that padding may have in any call, since a compile would take longer.
    tolerated: Cost
    history: History = field(default_factory=History)
    #: The numbers that cannot be padded, each with the reason.
    rigid: dict[int, str] = field(default_factory=dict)
    #: The numbers that a warm-up has compiled buckets for.
    warmed: frozenset[int] = frozenset()
    #: How many exact programs have been compiled, and how many a padded one is known to be worth.
    exact_compiles: int = 0
    compile_ratio: int = 0
    #: By its key, each trace that cost too much to compile for its call. None if it would for any.
    refused: dict[Hashable, Formulas | None] = field(default_factory=dict)
    #: The cells whose programs fail where exact ones do not, and the latest candidate.
    failed: set[Cell] = field(default_factory=set)
    failure: Failure | None = None
    #: The programs, by their cells and their keys in the cache.
    held: dict[tuple[Cell, Hashable], Price] = field(default_factory=dict)
    #: For a cell without a program of its own: the work in one, and the time it would have saved.
    works: dict[Cell, int] = field(default_factory=dict)
    lost: dict[Cell, float] = field(default_factory=dict)
    #: How often the latest padded calls had each shape, and the keys of those that were frequent.
    recent: Counter[Numbers] = field(default_factory=Counter)
    promoted: set[Hashable] = field(default_factory=set)

    def serving(self, numbers: Numbers) -> Served | None:
        """The cheapest compiled program that serves these sizes, unless it costs too much."""
        for (cell, key), _ in sorted(self.held.copy().items(), key=lambda item: item[1]):
            if (program := self.cache.peek(key)) is None or cell in self.failed:
                self.held.pop((cell, key), None)
            elif (served := _served(key, cell, program, numbers)) and not self._is_wasteful(
                program.formulas, cell, numbers
            ):
                return served
        return None

    def cell(
        self,
        history: History,
        ladder: Ladder,
        also: Collection[int] = (),
        rising: Ladder | None = None,
    ) -> Cell:
        """The last call's. The numbers that keep growing may have their own ladder."""
        varied = history.varied() if len(history.first) > 2 or self.forced else ()
        places = {*self.forced, *varied, *also} - self.rigid.keys()
        names = [names[0] if names else None for names in self.names]
        special = dict.fromkeys(history.rising(), rising) if rising else {}
        return history.cell(
            places, names, lambda at, n: self._ladder(at, special.get(at, ladder))(n)
        )

    def cells(self, history: History) -> Iterator[Cell]:
        """Those to try for the last call, from the one that serves most calls to the cheapest."""
        own = self.cell(history, ladders.coarse)
        if history.is_growing:
            roomy = self.cell(history, ladders.coarse, rising=ladders.roomy)
            if self._costs_at_most(_ROOMIEST, roomy, own, growing=True):
                yield roomy
            yield self.cell(history, ladders.coarse, rising=ladders.ahead)
        elif not self.forced:
            highs = (ladders.coarse(history.high[place]) for place, *_ in own.symbols)
            if self._costs_at_most(_WIDEST, wide := own.with_capacities([*highs]), own):
                yield wide
        yield own
        yield self.cell(history, ladders.fine)

    def build(
        self,
        request: Request,
        layout: Layout,
        choose: Callable[[], Iterable[Cell]],
        history: History | None,
    ) -> Served | None:
        """Compile for the first cell that suits the call. With a history, for others too."""
        # One failure may be due to its sizes. More than the successes suggest that all will fail.
        if len(self.failed) > len(self.held) + 1:
            return None
        for cell in dict.fromkeys(choose()):
            if not cell.symbols or cell in self.failed or self._is_too_early:
                continue
            try:
                if served := self._build(request, layout, cell, history):
                    return served
            except TooLarge:
                continue
            except NoRule as obstacle:
                # A symbol past the cell's own is a count that the program would have computed.
                blamed = [p for i, p in enumerate(cell.symbols) if i in obstacle.symbols]
                places = itertools.chain(*(blamed or cell.symbols))
                self.rigid.update(dict.fromkeys(places, str(obstacle)))
                return self.build(request, layout, choose, history)
            except (
                Exception
            ) as error:  # the exact program reports what is wrong, or else it answers
                self.suspect(layout.numbers, cell, error)
                return None
        return None

    def suspect(self, numbers: Numbers, cell: Cell, error: Exception) -> None:
        """Many rules leave an empty tensor to the exact program, which says nothing of others."""
        if all(numbers[place] for place, *_ in cell.symbols):
            subject = error.nodes[0] if isinstance(error, NeedsHost) and error.nodes else None
            message = f"{subject} {error}" if subject else f"{type(error).__name__}: {error}"
            self.failure = Failure(numbers, cell, message)

    def confirmed_failure(self, numbers: Numbers) -> str | None:
        """The exact program has taken these sizes. If a padded one failed on them, its error."""
        if not (failure := self.failure) or failure.numbers != numbers:
            return None
        self.failed, self.failure = {*self.failed, failure.cell}, None
        return failure.message

    def _build(
        self, request: Request, layout: Layout, cell: Cell, history: History | None
    ) -> Served | None:
        hints = cell.values(layout.numbers)
        assert hints is not None
        for variant in range(_MOST_VARIANTS):
            key, started = (layout.family, cell, variant), time.perf_counter()

            def compiled(key: Hashable = key, variant: int = variant) -> Program:
                draft = self._drafted(request, layout, cell, key, variant)
                if history is None or variant:
                    return draft.compiled()
                return self._with_companions(request, layout, cell, hints, draft, history)

            program = self._keep(key, cell, compiled, started)
            if served := _served(key, cell, program, layout.numbers):
                return None if self._is_wasteful(program.formulas, cell, layout.numbers) else served
        return None

    def _drafted(
        self, request: Request, layout: Layout, cell: Cell, key: Hashable, variant: int
    ) -> programs.Draft:
        """It raises `TooLarge` if the program is not worth compiling for this call."""
        hints, refused, formulas = cell.values(layout.numbers), self.refused.copy(), None
        assert hints is not None
        if key not in refused or not self._is_wasteful(refused[key], cell, layout.numbers):
            with suppress(TooLarge):
                draft = programs.drafted(request, layout, cell, hints, variant)
                formulas, nodes = draft.trace.formulas, len(request.stage.graph.nodes)
                assert formulas is not None
                self.compile_ratio = waste.compile_ratio(formulas, nodes)
                if not (self._is_too_early or self._is_wasteful(formulas, cell, layout.numbers)):
                    return draft
            self.refused = (refused if len(refused) < _MOST_REFUSED else {}) | {key: formulas}
        raise TooLarge("costs several times as much when it is padded")

    @property
    def _is_too_early(self) -> bool:
        """Unless the user asks for it, a slow compile waits until exact ones have cost as much."""
        return self.exact_compiles < self.compile_ratio and not (self.forced or self.warmed)

    def _is_wasteful(self, formulas: Formulas | None, cell: Cell, numbers: Numbers) -> bool:
        """Rounding up to a bucket that the user has asked for is no waste."""

        def size(places: tuple[int, ...]) -> int:
            asked = (at for at in places if at in self.chosen or at in self.warmed)
            number = numbers[places[0]]
            return max((self._ladder(at, ladders.coarse)(number) for at in asked), default=number)

        sizes = [*map(size, cell.symbols)]
        return formulas is None or waste.is_wasteful(formulas, self.tolerated, sizes)

    def _costs_at_most(self, times: int, wide: Cell, cell: Cell, *, growing: bool = False) -> bool:
        """Judged by an earlier program, if there is one."""
        alike = (key for other, key in self.held.copy() if other.symbols == wide.symbols)
        program = next(filter(None, map(self.cache.peek, alike)), None)
        if program is None or program.formulas is None:
            return math.prod(wide.capacities) <= times * math.prod(cell.capacities)
        # A decoder's step reads all its weights, beside which a roomy cache is cheap.
        weights = sum(weight.size for weight in program.weights.weights) if growing else 0
        return _costs_little_more(wide, cell, program.formulas, times, weights)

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
        if is_slow and _costs_little_more(spare, cell, formulas, _WIDEST):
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
        price = Price(program.formulas.work(cell.capacities), time.perf_counter() - started)
        self.held.setdefault((cell, key), price)
        return program

    def _ladder(self, place: int, ladder: Ladder) -> Ladder:
        return ladders.chosen(self.chosen[place], ladder) if place in self.chosen else ladder


def _costs_little_more(
    wide: Cell, cell: Cell, formulas: Formulas, times: int, fixed: int = 0
) -> bool:
    """`fixed` is further work that both have."""
    work = formulas.work([cell.limits[place] for place, *_ in wide.symbols])
    most = max(times * (work + fixed), waste.SLIGHT.elements)
    return formulas.work(wide.capacities) + fixed <= most


def _served(key: Hashable, cell: Cell, program: Program, numbers: Numbers) -> Served | None:
    values = cell.values(numbers)
    solution = program.formulas and values is not None and program.formulas.solve(values)
    return Served(key, cell, program, solution) if solution else None
