"""The sizes of a program under a transformation, which has no other to fall back on.

All of them are formulas over counts, and each conclusion is proved. Integer arithmetic is kept as
polynomials, so that equal formulas are one size, and interval arithmetic gives the bounds. What
cannot be proved is computed as the program runs.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.sizes.env import Checks, ShapeEnv, plainness
from onnx2jax.sizes.expressions import (
    EXCESS,
    LONGEST,
    Dim,
    NoRule,
    Size,
    holds,
    require,
    simplified,
)
from onnx2jax.sizes.formulas import Equation, maximum, minimum, select
from onnx2jax.sizes.intervals import Ranges
from onnx2jax.sizes.polynomials import Polynomial

# An operation on the first many cells takes microseconds. The second is a last resort.
_CELLS, _MOST_CELLS = 2**12, 2**22
_MOST_TERMS, _MOST_TABLES, _MOST_ENTRIES = 256, 2**13, 2**24


@dataclass(eq=False)
class ProvingEnv(ShapeEnv):
    can_fall_back = False

    def __post_init__(self) -> None:
        self._limits: dict[int, int] = {}
        self._made: dict[Hashable, Size] = {}
        self._ranges: dict[frozenset[int], Ranges] = {}
        # A call that fails a check has no result, so later conclusions may rest on these two.
        self._facts: list[Size] = []
        self._settled: dict[int, Dim] = {}
        # What the facts so far make of each size.
        self._simplified: dict[int, Dim] = {}
        self._capacities: dict[int, int] = {}
        # By the identity of some flags, and a capacity: the flags, kept alive, and their count.
        self._counts: dict[tuple[int, int], tuple[object, Size]] = {}

    def count(self, value: jax.Array, most: int, flags: object = None) -> Dim:
        if jax.export.is_symbolic_dim(most):
            raise NoRule("has a size that depends on values, and a bound that is symbolic")
        if most == 0:
            return 0
        if (key := (id(flags), most)) in self._counts:
            return self.simplified(self._counts[key][1])
        place = len(self.places)
        size = Size(self, place, np.zeros(0, np.int64), frozenset([place]), True)
        self.places.append(size)
        self._limits[place], self._values[place] = most, value.astype(dtypes.canonical(np.int64))
        if flags is not None:
            self._counts[key] = flags, size
        return size

    def apply(self, function: Callable[..., Any], *operands: Dim) -> Dim:
        operands = tuple(map(simplified, operands))
        if not any(isinstance(x, Size) for x in operands):
            return function(*operands)
        if isinstance(function, Polynomial):
            return self._sum(function.composed(*map(_polynomial, operands)))
        if all(map(_is_integer, operands)):
            return self._of_integers(function, *operands)
        return self._formula(function, *operands)

    def simplified(self, size: Size) -> Dim:
        if size.place not in self._simplified:
            self._simplified[size.place] = size  # two equal sizes may each lead to the other
            found = self._simplified[size.place] = self._derived(size)
            if isinstance(found, Size) and size.place in self._capacities:
                self._capacities.setdefault(found.place, self._capacities[size.place])
        return self._simplified[size.place]

    def agree(self, a: Dim, b: Dim) -> bool:
        a, b = sorted((simplified(a), simplified(b)), key=plainness)
        if a is b or not isinstance(b, Size):
            return a is b or bool(a == b)
        if not isinstance(a, Size) or isinstance(is_equal := a == b, Size) or not is_equal:
            return False
        self._settle(b, a)
        return True

    def equate(self, a: Dim, b: Dim) -> Dim:
        a, b = sorted((simplified(a), simplified(b)), key=plainness)
        if a is not b:
            require(a == b)
            if isinstance(b, Size):
                self._settle(b, a)
        return simplified(a)

    def guard(self, size: Size, value: Dim) -> None:
        """Only a condition is guarded here, and so `value` is true."""
        self.check(self.value(size) == value)
        self.assume(size)

    def assume(self, condition: Size) -> None:
        self._facts.append(condition)
        self._settle(condition, True)

    def bounds(self, size: Size) -> tuple[float, float]:
        if size.roots not in self._ranges:
            self._ranges[size.roots] = self._over(size.roots, _CELLS)
        return self._ranges[size.roots].of(size, self._facts)

    def capacity(self, size: Size) -> int:
        if size.place not in self._capacities:
            require(size >= 0)
            _, most = self.bounds(size)
            if most >= LONGEST:
                _, most = self._over(size.roots, _MOST_CELLS).of(size, self._facts)
            if most >= LONGEST:
                raise NoRule("has a size that depends on values, and no bound for it", [size])
            self._capacities.setdefault(size.place, max(int(most), 1))
        return self._capacities[size.place]

    def table(
        self,
        function: Callable[..., Any],
        operands: Sequence[Dim],
        shape: tuple[int, ...],
        dtype: DType,
    ) -> jax.Array:
        """One for each value of the counts, of which the program picks one."""
        roots = sorted(frozenset[int]().union(*(x.roots for x in operands if isinstance(x, Size))))
        extents = [self._limits[root] + 1 for root in roots]
        if math.prod(extents) > _MOST_TABLES or math.prod([*extents, *shape]) > _MOST_ENTRIES:
            raise NoRule("needs too many tables for a size that depends on values", operands)
        tables = np.zeros((*extents, *shape), dtype)
        for counts, numbers in self._over(roots, _MOST_CELLS).points(operands, self._facts):
            table = np.asarray(function(*numbers), dtype)
            tables[tuple(counts)][tuple(map(slice, table.shape))] = table
        return jnp.asarray(tables)[tuple(self._values[root] for root in roots)]

    @contextmanager
    def nested(self) -> Iterator[Checks]:
        """It may never run, so what it assumes holds only within it."""
        outer = self._facts, self._settled, self._capacities, self._counts
        self._facts, self._settled = copy(self._facts), copy(self._settled)
        self._capacities, self._counts = copy(self._capacities), copy(self._counts)
        try:
            with super().nested() as checks:
                yield checks
        finally:
            self._facts, self._settled, self._capacities, self._counts = outer
            self._simplified = {}

    def _settle(self, size: Size, value: Dim) -> None:
        self._settled[size.place], self._simplified = value, {}

    def _derived(self, size: Size) -> Dim:
        """The size, worked out again with all that has been concluded since it was made."""
        if size.place in self._settled:
            return simplified(self._settled[size.place])
        if size.equation:
            operands = (self.places[place] for place in size.equation.operands)
            if (found := self.apply(size.equation.function, *operands)) is not size:
                return found
        low, high = self.bounds(size)
        require(low <= high)
        return size.samples.dtype.type(low).item() if low == high else size

    def _of_integers(self, function: Callable[..., Any], *operands: Dim) -> Dim:
        """One form for each formula, as far as that is cheap."""
        a, b = operands[0], operands[-1]
        if function in (operator.add, operator.sub, operator.mul):
            p, q = _polynomial(a), _polynomial(b)
            if function is not operator.mul or len(p.terms) * len(q.terms) <= _MOST_TERMS:
                return self._sum(function(p, q))
        elif function in (operator.floordiv, operator.mod):
            quotient = _polynomial(a).quotient(_polynomial(b))
            whole, rest = self._sum(quotient), self._sum(_polynomial(a) - quotient * _polynomial(b))
            if not isinstance(rest, Size) and rest == 0:
                return whole if function is operator.floordiv else 0
            if function is operator.mod and holds(a >= 0) and holds(a < b):
                return a
            part = self._formula(function, rest, b)
            return whole + part if function is operator.floordiv else part
        elif function in (operator.eq, operator.ne):
            differences = _polynomial(a) - _polynomial(b), _polynomial(b) - _polynomial(a)
            difference = self._sum(max(differences, key=lambda x: x.terms[-1:]))
            is_equal = self._formula(operator.eq, difference, 0)
            return is_equal if function is operator.eq else 1 - is_equal
        elif function in EXCESS:
            return self._formula(operator.ge, EXCESS[function](a, b), 0)
        elif function in (maximum, minimum):
            for low, high in ((a, b), (b, a)):
                if holds(low <= high):
                    return high if function is maximum else low
            return self._extreme(function, *sorted(operands, key=plainness))
        elif function is select and (not isinstance(a, Size) or self.agree(operands[1], b)):
            return operands[1] if isinstance(a, Size) or a else b
        return self._formula(function, *operands)

    def _extreme(self, function: Callable[..., Any], a: Dim, b: Dim) -> Dim:
        """Intervals cannot tell that a minimum is at most its operands, so it is noted."""
        y = self._formula(function, a, b)
        for x in (a, b):
            if isinstance(truth := y <= x if function is minimum else y >= x, Size):
                self._settled[truth.place] = self._simplified[truth.place] = True
        return y

    def _sum(self, polynomial: Polynomial[int]) -> Dim:
        variables = [self.places[place] for place in polynomial.variables]
        if len(variables) == 1 and polynomial.terms == ((polynomial.variables, 1),):
            return simplified(variables[0])
        return self._formula(polynomial, *variables)

    def _formula(self, function: Callable[..., Any], *operands: Dim) -> Dim:
        if not (sizes := [x for x in operands if isinstance(x, Size)]):
            return function(*operands)
        key = function, *(x.place if isinstance(x, Size) else repr(x) for x in operands)
        if key not in self._made:
            places = tuple(map(self.place, operands))
            equation = Equation(len(self.places), function, places)
            none = function(*(x.samples if isinstance(x, Size) else x for x in operands))
            roots = frozenset[int]().union(*(x.roots for x in sizes))
            self._made[key] = Size(self, len(self.places), none, roots, True, equation)
            self.places.append(self._made[key])
        return self.simplified(self._made[key])

    def _over(self, roots: Iterable[int], budget: int) -> Ranges:
        return Ranges(self.places, {root: self._limits[root] for root in roots}, budget)


def _is_integer(x: Dim) -> bool:
    return np.result_type(x.samples if isinstance(x, Size) else x).kind != "f"


def _polynomial(x: Dim) -> Polynomial[int]:
    """Its variables are the places of counts, and of formulas that are no polynomials."""
    if not isinstance(x, Size):
        return Polynomial.constant(int(x))
    if x.equation and isinstance(x.equation.function, Polynomial):
        return x.equation.function
    return Polynomial.variable(x.place)
