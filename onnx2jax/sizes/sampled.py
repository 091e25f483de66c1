"""The sizes of a padded program, which can leave a call to another.

Nothing here does algebra. Each formula is tried on a thousand samples of the symbols: one that
always gives 64 is taken to be 64, and its largest result is its capacity. Each such
conclusion becomes a guard, which every call checks for its own sizes.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.sizes.env import ShapeEnv, plainness
from onnx2jax.sizes.expressions import (
    LONGEST,
    Dim,
    Size,
    TooLarge,
    capacity,
    is_data_dependent,
    require,
    simplified,
)
from onnx2jax.sizes.formulas import CostModel, Equation, Term

# A size that rare calls make this many times larger than usual can be trimmed, but not below this.
_OUTLYING, _LEAST_TRIMMED = 4, 32
_PROBES = 64
_SAMPLES = 1024
# Many models take only multiples of a stride or of a patch, on all their axes at once.
_STRIDES = np.resize([1, 1, 1, 1, 1, 2, 4, 8, 14, 16, 28, 32, 32, 56, 64, 128], _SAMPLES)
#: The first samples, which are the hint and the bucket's largest sizes.
_CORNERS = 17


@dataclass(eq=False)
class SampledEnv(ShapeEnv):
    can_fall_back = True

    #: They compute the sizes, and check the guards.
    equations: list[Equation] = field(default_factory=list)
    #: As in `PaddedInputs`.
    trimmed: bool = False
    costs: CostModel = field(default_factory=CostModel)

    def __post_init__(self) -> None:
        # The samples that pass the host's guards, and those that pass the program's too.
        self._valid = np.ones((2, _SAMPLES), bool)
        # The places of the sizes that those samples are known to disagree on.
        self._varying: set[int] = set()
        self._made: dict[Hashable, Size] = {}
        self._settled: dict[int, Dim] = {}
        self._capacities: dict[int, int] = {}
        self._definitions: dict[int, Dim] = {}
        self._symbols: dict[int, Size] = {}
        self._complete: set[frozenset[int]] = set()
        # The places of the formulas that samples may misjudge, which would waste a run.
        self._undecided: set[int] = set()
        # Some valid samples, and by their values there, the sizes in the first so many places.
        self._probes, self._indexed = np.zeros(0, int), 0
        self._lookalikes = defaultdict[Hashable, list[Size]](list)

    def symbol(self, hint: int, capacity: int) -> Size:
        return self._symbol(_symbol_samples(len(self.places), hint, capacity), capacity, False)

    def count(self, value: jax.Array, most: int, flags: object = None) -> Dim:
        if most == 0:
            return 0
        size = self._symbol(_count_samples(len(self.places), most), most, True)
        self._values[size.place] = value.astype(dtypes.canonical(np.int64))
        if _is_complete(most):
            self._complete.add(size.roots)
        return size

    def apply(self, function: Callable[..., Any], *operands: Dim) -> Dim:
        sizes = [x for x in operands if isinstance(x, Size)]
        if not sizes:
            return function(*operands)
        key = function, *(x.place if isinstance(x, Size) else repr(x) for x in operands)
        if key not in self._made:
            places = tuple(map(self.place, operands))
            equation = Equation(len(self.places), function, places)
            roots = frozenset[int]().union(*(x.roots for x in sizes))
            data_dependent = any(x.data_dependent for x in sizes)
            made = Size(
                self, len(self.places), self._sampled(equation), roots, data_dependent, equation
            )
            self._made[key] = made
            self.places.append(made)
            self.equations.append(equation)
            if self._may_be_missed(made, operands) or self._undecided.intersection(places):
                self._undecided.add(made.place)
            else:
                self._merge(made)
        return self.simplified(self._made[key])

    def simplified(self, size: Size) -> Dim:
        if size.place in self._settled:
            return simplified(self._settled[size.place])
        if size.place in self._varying:
            return size
        values = size.samples[self._valid[int(size.data_dependent)]]
        if (values == values[0]).all() and size.place not in self._undecided:
            self.guard(size, values[0].item())
            return values[0].item()
        self._varying.add(size.place)
        return size

    def agree(self, a: Dim, b: Dim) -> bool:
        valid = self._valid[int(is_data_dependent(a) or is_data_dependent(b))]
        if not (_samples_of(a) == _samples_of(b))[valid].all():
            return False
        self.equate(a, b)
        return True

    def equate(self, a: Dim, b: Dim) -> Dim:
        a, b = sorted((simplified(a), simplified(b)), key=plainness)
        if a is b or not isinstance(b, Size):
            require(a is b or a == b)
            return a
        require(b.data_dependent or _samples_of(a)[0] == b.samples[0])
        if not (_samples_of(a) == b.samples)[self._valid[int(b.data_dependent)]].all():
            self._redraw(b, a) or self._redraw(a, b)
        self.guard(b, a)
        return a

    def guard(self, size: Size, value: Dim) -> None:
        if size.place in self._settled:
            self.equate(size, value)
            return
        equation = Equation(None, operator.eq, (size.place, self.place(value)))
        passed = self._sampled(equation)
        roots = size.roots | (value.roots if isinstance(value, Size) else set())
        if size.data_dependent and not (
            roots in self._complete and passed.all() and not self._definitions
        ):
            self.check(self.value(size) == self.value(value))
        self.equations.append(equation)
        if not passed.all():
            self._valid[int(size.data_dependent) :] &= passed
            self._varying.clear()
        require(self._valid[1].any())
        self._settled[size.place] = value

    def capacity(self, size: Size) -> int:
        if size.place not in self._capacities:
            require(size >= 0)
            # A data-dependent guard fails only after a run, so it gets all that it might need.
            values = size.samples if size.data_dependent else size.samples[self._valid[0]]
            length = max(int(values.max()), 1)
            if self.trimmed and not size.data_dependent:
                usual = size.samples[:_CORNERS][self._valid[0, :_CORNERS]]
                if length > _OUTLYING * (most := int(usual.max(initial=_LEAST_TRIMMED))):
                    length = most + most // 2
            if length >= LONGEST:  # before a rule makes a table of that length
                raise TooLarge(f"needs room for {length:,} positions", [size])
            self._capacities[size.place] = length
            require(size <= length)
        return self._capacities[size.place]

    def note_tensor(self, shape: Sequence[Dim]) -> None:
        self.costs.add_tensor(*self._term(shape))

    def note_product(self, *sizes: Dim) -> None:
        term, coefficient = self._term([*map(simplified, sizes)])
        self.costs.multiplications[term] += coefficient

    @contextmanager
    def repeating(self, times: Callable[[], Dim]) -> Iterator[None]:
        outer, self.costs = self.costs, CostModel()
        try:
            yield
        finally:
            inner, self.costs = self.costs, outer
        # Padding adds no repeats, so those of this call can stand for any call's.
        outer.add(inner, max(int(_samples_of(times())[0]), 1))

    def with_capacity(self, size: Size, length: int) -> Size:
        """The size, which gets exactly this capacity."""
        require(size <= length)
        self._capacities[size.place] = length
        return size

    def host_equations(self) -> list[Equation]:
        return [equation for equation in self.equations if not self._is_data_dependent(equation)]

    def _term(self, sizes: Sequence[Dim]) -> tuple[Term, int]:
        """Their product. A data-dependent size counts as its capacity, which the host knows."""
        known = [size for size in sizes if isinstance(size, Size) and not size.data_dependent]
        others = (size for size in sizes if is_data_dependent(size) or not isinstance(size, Size))
        self.costs.capacities.update((size.place, self.capacity(size)) for size in known)
        return tuple(size.place for size in known), math.prod(map(capacity, others))

    def _is_data_dependent(self, equation: Equation) -> bool:
        return any(is_data_dependent(self.places[place]) for place in equation.operands)

    def _symbol(self, values: NDArray, capacity: int, data_dependent: bool) -> Size:
        size = Size(self, len(self.places), values, frozenset([len(self.places)]), data_dependent)
        self.places.append(size)
        self._symbols[size.place], self._capacities[size.place] = size, capacity
        return size

    def _sampled(self, equation: Equation) -> NDArray:
        operands = (self.places[place] for place in equation.operands)
        with np.errstate(all="ignore"):
            return np.asarray(
                equation.function(*(x.samples if isinstance(x, Size) else x for x in operands))
            )

    def _may_be_missed(self, made: Size, operands: Sequence[Dim]) -> bool:
        """Whether it compares counts that pass each other between the samples."""
        is_comparison = made.samples.dtype == bool and len(operands) == 2
        if not (made.data_dependent and is_comparison) or made.roots in self._complete:
            return False
        a, b = (_samples_of(x)[self._valid[1]] for x in operands)
        answers = made.samples[self._valid[1]]
        return bool((a < b).any() and (a > b).any() and (answers == answers[0]).all())

    def _merge(self, size: Size) -> None:
        """Let an earlier size stand for a new one, so that formulas do not pile up."""
        if self.simplified(size) is not size:
            return
        valid = self._valid[int(size.data_dependent)]
        for other in self._earlier_like(size):
            if (
                other.samples.dtype == size.samples.dtype
                and other.data_dependent <= size.data_dependent
                and other.place not in self._settled
                and other.place not in self._undecided
                and (other.samples == size.samples)[valid].all()
            ):
                self.guard(size, other)
                return

    def _earlier_like(self, size: Size) -> list[Size]:
        """Those that may always equal it. A search of all would take quadratic time."""
        if not (self._indexed and self._valid[1, self._probes].all()):
            valid = np.flatnonzero(self._valid[1])
            self._probes, self._indexed = valid[:: len(valid) // _PROBES + 1], 0
            self._lookalikes.clear()

        def key(x: Size) -> Hashable:
            return tuple(x.samples[self._probes].tolist())

        for other in self.places[self._indexed : size.place]:
            if isinstance(other, Size) and other.place not in self._settled:
                self._lookalikes[key(other)].append(other)
        self._indexed = size.place
        return self._lookalikes.get(key(size), [])

    def _redraw(self, symbol: Dim, value: Dim) -> bool:
        """Give a symbol the samples of what it must equal, since few would match by chance."""
        if not isinstance(symbol, Size) or symbol.equation or symbol.place in self._definitions:
            return False
        if is_data_dependent(value) > symbol.data_dependent or symbol.place in self._sources(value):
            return False
        self._definitions[symbol.place], self._indexed = value, 0
        self._varying.clear()
        for _ in self._definitions:  # one may follow from another
            self._valid[:] = True
            for place, definition in self._definitions.items():
                defined = self._symbols[place]
                defined.samples = _samples_of(definition)
                within = (defined.samples >= 0) & (defined.samples <= self._capacities[place])
                self._valid[int(defined.data_dependent) :] &= within
            for equation in self.equations:
                if equation.result is None:
                    self._valid[int(self._is_data_dependent(equation)) :] &= self._sampled(equation)
                else:
                    self.places[equation.result].samples = self._sampled(equation)
        return True

    def _sources(self, value: Dim) -> set[int]:
        roots = value.roots if isinstance(value, Size) else frozenset()
        return set(roots).union(*(self._sources(self._definitions.get(root)) for root in roots))


def _symbol_samples(seed: int, hint: int, capacity: int) -> NDArray:
    """The first is the hint, and the next few are the largest multiple of each stride."""
    rng = np.random.default_rng(seed)
    stride = np.where(capacity >= _STRIDES, _STRIDES, 1)
    most = capacity // stride
    few = np.minimum(most, 40)
    choices = most, most - rng.integers(few + 1), rng.integers(few // 4 + 1), rng.integers(most + 1)
    kind = rng.choice(5, _SAMPLES, p=[0.3, 0.2, 0.1, 0.3, 0.1])
    kind[:_CORNERS] = 0
    kind[0] = 4
    return np.asarray(np.choose(kind, [*(x * stride for x in choices), hint]), np.int64)


def _count_samples(seed: int, most: int) -> NDArray:
    """For a size that depends on values. If `_is_complete(most)`, every count is among them."""
    samples = _symbol_samples(seed, most, most)
    if _is_complete(most):
        samples[-most - 1 :] = np.random.default_rng(seed).permutation(most + 1)
    return samples


def _is_complete(most: int) -> bool:
    return most < _SAMPLES // 2


def _samples_of(size: Dim) -> NDArray:
    return size.samples if isinstance(size, Size) else np.full(_SAMPLES, size)
