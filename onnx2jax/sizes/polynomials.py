"""Integer polynomials in a normal form, so that equal ones are equal as tuples."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

#: The numbers of some variables, in order and with repeats, and a coefficient.
Term = tuple[tuple[int, ...], int]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[Term, ...]

    @staticmethod
    def of(terms: Iterable[Term]) -> "Polynomial":
        sums = Counter[tuple[int, ...]]()
        for factors, coefficient in terms:
            sums[tuple(sorted(factors))] += coefficient
        return Polynomial(tuple(sorted(term for term in sums.items() if term[1])))

    @cached_property
    def variables(self) -> tuple[int, ...]:
        return tuple(sorted({x for factors, _ in self.terms for x in factors}))

    def __call__(self, *values: Any) -> Any:
        """Its value, given one for each of its `variables`."""
        named = dict(zip(self.variables, values, strict=True))
        return sum(math.prod((named[x] for x in factors), start=c) for factors, c in self.terms)

    def composed(self, *values: "Polynomial") -> "Polynomial":
        """With these in place of its `variables`."""
        named = dict(zip(self.variables, values, strict=True))
        products = (
            math.prod((named[x] for x in factors), start=Polynomial((((), c),)))
            for factors, c in self.terms
        )
        return Polynomial.of(term for product in products for term in product.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((*self.terms, *other.terms))

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((*self.terms, *((factors, -c) for factors, c in other.terms)))

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((x + y, a * b) for x, a in self.terms for y, b in other.terms)

    def quotient(self, divisor: "Polynomial") -> "Polynomial":
        """That of the terms which a divisor of one term divides evenly.

        A longer divisor must divide the whole evenly, or else this is zero.
        """
        if not divisor.terms:
            return divisor
        common, scale = divisor.terms[-1]
        found = Polynomial.of(
            (tuple((Counter(factors) - Counter(common)).elements()), c // scale)
            for factors, c in self.terms
            if c % scale == 0 and Counter(common) <= Counter(factors)
        )
        return found if len(divisor.terms) == 1 or found * divisor == self else Polynomial(())
