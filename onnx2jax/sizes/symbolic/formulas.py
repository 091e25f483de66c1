"""Formulas for sizes: polynomials in a normal form, in the syntax of JAX's symbolic shapes."""

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


class Call(NamedTuple):
    function: str
    left: "Formula"
    right: "Formula"

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


#: A variable, which is at least 1, or a function of two formulas.
Factor: TypeAlias = str | Call
Term: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Formula:
    """`constant`, plus each of the `terms` times its coefficient."""

    constant: int = 0
    terms: tuple[tuple[Term, int], ...] = ()

    @staticmethod
    def of(factor: Factor) -> "Formula":
        return Formula(0, (((factor,), 1),))

    @staticmethod
    def total(terms: Iterable[tuple[Term, int]]) -> "Formula":
        sums = Counter[Term]()
        for term, coefficient in terms:
            sums[tuple(sorted(term, key=str))] += coefficient
        constant = sums.pop((), 0)
        kept = (item for item in sums.items() if item[1])
        return Formula(constant, tuple(sorted(kept, key=lambda item: [*map(str, item[0])])))

    def __add__(self, other: "Formula | int") -> "Formula":
        return Formula.total([*self._items(), *_formula(other)._items()])

    def __mul__(self, other: "Formula | int") -> "Formula":
        others = _formula(other)._items()
        return Formula.total((s + t, a * b) for s, a in self._items() for t, b in others)

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: "Formula | int") -> "Formula":
        return self + -other

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = [
            f"{'-' if k < 0 else '+'} "
            + "*".join([str(abs(k))] * (abs(k) != 1 or not term) + [*map(str, term)])
            for term, k in self._items()
            if k
        ]
        return " ".join(parts).removeprefix("+ ") or "0"

    def _items(self) -> list[tuple[Term, int]]:
        return [*self.terms, ((), self.constant)]

    def factors(self) -> Iterator[Factor]:
        """All of them, inner ones first."""
        for factor in (factor for term, _ in self.terms for factor in term):
            if isinstance(factor, Call):
                yield from factor.left.factors()
                yield from factor.right.factors()
            yield factor

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(factor for factor in self.factors() if isinstance(factor, str))

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return tuple(dict.fromkeys(f for f in self.factors() if isinstance(f, Call)))

    @cached_property
    def depth(self) -> int:
        """How deeply its calls nest."""
        return max((1 + max(x.left.depth, x.right.depth) for x in self.calls), default=0)

    def at(self, values: Mapping[str, Any]) -> Any:
        """The value for these values of the variables, which may be arrays."""

        def value(factor: Factor) -> Any:
            if isinstance(factor, str):
                return values[factor]
            with np.errstate(divide="ignore"):
                return FUNCTIONS[factor.function](factor.left.at(values), factor.right.at(values))

        return sum(math.prod(map(value, term)) * k for term, k in self._items())

    def rewritten(self, rule: Callable[[Factor], "Formula | None"]) -> "Formula":
        """With each factor replaced by what the rule gives, if anything; inner ones first."""

        def rewrite(factor: Factor) -> Formula:
            if isinstance(factor, Call):
                left, right = factor.left.rewritten(rule), factor.right.rewritten(rule)
                rebuilt = call(factor.function, left, right)
                if not rebuilt.calls or rebuilt != Formula.of(factor := rebuilt.calls[-1]):
                    return rebuilt
            return rule(factor) or Formula.of(factor)

        terms = (math.prod(map(rewrite, term), start=Formula(k)) for term, k in self.terms)
        return sum(terms, Formula(self.constant))


def _formula(value: Formula | int) -> Formula:
    return value if isinstance(value, Formula) else Formula(value)


def call(function: str, left: Formula, right: Formula) -> Formula:
    if function in ("min", "max"):
        if not (gap := left - right).terms:
            return left if (gap.constant > 0) == (function == "max") else right
        left, right = sorted((left, right), key=str, reverse=True)
    elif not right.terms and right.constant:
        sign = 1 if right.constant > 0 else -1
        quotient = _quotient(left * sign, right.constant * sign)
        return quotient if function == "floordiv" else left - quotient * right
    return Formula.of(Call(function, left, right))


def _quotient(dividend: Formula, divisor: int) -> Formula:
    """Rounded down. However many strides follow one another, this is one division."""
    whole = Formula.total((term, k // divisor) for term, k in dividend.terms if k % divisor == 0)
    whole += dividend.constant // divisor
    rest = dividend - whole * divisor
    if not rest.terms:
        return whole
    if rest.terms[0][1] < 0:
        return whole - _quotient(-rest + divisor - 1, divisor)
    if (common := math.gcd(divisor, *(k for _, k in rest.terms))) > 1:
        reduced = Formula(rest.constant // common, tuple((t, k // common) for t, k in rest.terms))
        return whole + _quotient(reduced, divisor // common)
    for (inner, *others), k in rest.terms:
        if k == 1 and not others and isinstance(inner, Call) and (by := constant_divisor(inner)):
            return whole + _quotient(inner.left + (rest - Formula.of(inner)) * by, divisor * by)
    return whole + Formula.of(Call("floordiv", rest, Formula(divisor)))


def constant_divisor(factor: Call) -> int:
    """0 unless it is a division by a constant."""
    return factor.right.constant if factor.function == "floordiv" and not factor.right.terms else 0


@lru_cache(4096)
def parse(text: str) -> Formula:
    """The formula of a size as JAX prints it."""
    return _parsed(ast.parse(text.replace("^", "**"), mode="eval").body)


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def _parsed(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int(number)):
            return Formula(number)
        case ast.Name(name):
            return Formula.of(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parsed(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
            return math.prod([_parsed(base)] * power, start=Formula(1))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result: Formula = _OPERATORS[type(op)](_parsed(left), _parsed(right))
            return result
        case ast.Call(ast.Name(function), [left, right]) if function in FUNCTIONS:
            return call(function, _parsed(left), _parsed(right))
    raise ValueError(f"{ast.unparse(node)!r} is not a size")
