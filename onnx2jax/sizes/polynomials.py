"""Integer polynomials in a normal form, so that equal ones are equal as tuples."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

#: A place in a `ShapeEnv`, or a name in JAX's syntax.
Variable = TypeVar("Variable", bound=int | str)


@dataclass(frozen=True)
class Polynomial(Generic[Variable]):
    #: Each has some variables, in order and with repeats, and a coefficient.
    terms: tuple[tuple[tuple[Variable, ...], int], ...] = ()

    @classmethod
    def total(cls, terms: Iterable[tuple[Iterable[Variable], int]]) -> Self:
        sums = Counter[tuple[Variable, ...]]()
        for factors, coefficient in terms:
            sums[tuple(sorted(factors))] += coefficient
        return cls(tuple(sorted(term for term in sums.items() if term[1])))

    @classmethod
    def constant(cls, number: int) -> Self:
        return cls.total([((), number)])

    @classmethod
    def variable(cls, variable: Variable) -> Self:
        return cls((((variable,), 1),))

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(sorted({x for factors, _ in self.terms for x in factors}))

    def __call__(self, *values: Any) -> Any:
        """Its value, given one for each of its `variables`."""
        named = dict(zip(self.variables, values, strict=True))
        return sum(math.prod((named[x] for x in factors), start=c) for factors, c in self.terms)

    def composed(self, *values: Self) -> Self:
        """With these in place of its `variables`."""
        named = dict(zip(self.variables, values, strict=True))
        products = (
            math.prod((named[x] for x in factors), start=self.constant(c))
            for factors, c in self.terms
        )
        return self.total(term for product in products for term in product.terms)

    def __add__(self, other: Self | int) -> Self:
        return self.total((*self.terms, *self._lifted(other).terms))

    def __neg__(self) -> Self:
        return type(self)(tuple((factors, -c) for factors, c in self.terms))

    def __sub__(self, other: Self | int) -> Self:
        return self + -other

    def __mul__(self, other: Self | int) -> Self:
        others = self._lifted(other).terms
        return self.total((x + y, a * b) for x, a in self.terms for y, b in others)

    def quotient(self, divisor: Self) -> Self:
        """That of the terms which a divisor of one term divides evenly.

        A longer divisor must divide the whole evenly, or else this is zero.
        """
        if not divisor.terms:
            return divisor
        common, scale = divisor.terms[-1]
        found = self.total(
            ((Counter(factors) - Counter(common)).elements(), c // scale)
            for factors, c in self.terms
            if c % scale == 0 and Counter(common) <= Counter(factors)
        )
        return found if len(divisor.terms) == 1 or found * divisor == self else type(self)()

    def _lifted(self, other: Self | int) -> Self:
        return self.constant(other) if isinstance(other, int) else other
