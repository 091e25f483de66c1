"""Formulas for an export's sizes, in the syntax of JAX's symbolic shapes."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from onnx2jax.sizes.polynomials import Polynomial

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Application(str):
    """A function of two formulas. To a polynomial it is one more variable, named by its text."""

    function: str
    left: "Formula"
    right: "Formula"

    def __new__(cls, function: str, left: "Formula", right: "Formula") -> "Application":
        self = super().__new__(cls, f"{function}({left}, {right})")
        self.function, self.left, self.right = function, left, right
        return self

    @property
    def divisor(self) -> int:
        """0 unless it is a division by a constant."""
        return self.right.offset if self.function == "floordiv" and not self.right.variables else 0


class Formula(Polynomial[str]):
    """Its variables are applications, and symbols, which are at least 1."""

    def __str__(self) -> str:
        parts = [
            f"{'-' if k < 0 else '+'} " + "*".join([str(abs(k))] * (abs(k) != 1 or not x) + [*x])
            for x, k in sorted(self.terms, key=lambda term: not term[0])
        ]
        return " ".join(parts).removeprefix("+ ") or "0"

    @property
    def offset(self) -> int:
        return dict(self.terms).get((), 0)

    @property
    def coefficients(self) -> list[int]:
        """Those of all terms but the offset."""
        return [k for factors, k in self.terms if factors]

    @cached_property
    def applications(self) -> tuple[Application, ...]:
        """At any depth, inner ones first."""
        factors = (x for term, _ in self.terms for x in term if isinstance(x, Application))
        nested = (y for x in factors for y in (*x.left.applications, *x.right.applications, x))
        return tuple(dict.fromkeys(nested))

    @cached_property
    def symbols(self) -> frozenset[str]:
        parts = self, *(side for x in self.applications for side in (x.left, x.right))
        return frozenset(x for part in parts for x in part.variables) - {*self.applications}

    @cached_property
    def depth(self) -> int:
        """How deeply its applications nest."""
        return max((1 + max(x.left.depth, x.right.depth) for x in self.applications), default=0)

    def at(self, values: Mapping[str, Any]) -> Any:
        """The value for these values of the symbols, which may be arrays."""

        def value(x: str) -> Any:
            if not isinstance(x, Application):
                return values[x]
            with np.errstate(divide="ignore"):
                return FUNCTIONS[x.function](x.left.at(values), x.right.at(values))

        return self(*map(value, self.variables))

    def rewritten(self, rule: Callable[[str], "Formula | None"]) -> "Formula":
        """With each variable replaced by what the rule gives, if anything; inner ones first."""

        def rewrite(x: str) -> Formula:
            if isinstance(x, Application):
                rebuilt = _applied(x.function, x.left.rewritten(rule), x.right.rewritten(rule))
                if not rebuilt.applications or rebuilt != self.variable(x := rebuilt.variables[0]):
                    return rebuilt
            return rule(x) or self.variable(x)

        return self.composed(*map(rewrite, self.variables))


def _applied(function: str, left: Formula, right: Formula) -> Formula:
    if function in ("min", "max"):
        if not (gap := left - right).variables:
            return left if (gap.offset > 0) == (function == "max") else right
        left, right = sorted((left, right), key=str, reverse=True)
    elif not right.variables and right.offset:
        sign = 1 if right.offset > 0 else -1
        quotient = _quotient(left * sign, right.offset * sign)
        return quotient if function == "floordiv" else left - quotient * right
    return Formula.variable(Application(function, left, right))


def _quotient(dividend: Formula, divisor: int) -> Formula:
    """Rounded down. However many strides follow one another, this is one division."""
    whole = (dividend - dividend.offset % divisor).quotient(Formula.constant(divisor))
    rest = dividend - whole * divisor
    if not rest.variables:
        return whole
    if rest.coefficients[0] < 0:
        return whole - _quotient(-rest + divisor - 1, divisor)
    if (common := math.gcd(divisor, *rest.coefficients)) > 1:
        return whole + _quotient(_quotient(rest, common), divisor // common)
    for x in rest.variables:
        if isinstance(x, Application) and x.divisor and ((x,), 1) in rest.terms:
            others = rest - Formula.variable(x)
            return whole + _quotient(x.left + others * x.divisor, divisor * x.divisor)
    return whole + Formula.variable(Application("floordiv", rest, Formula.constant(divisor)))


@lru_cache(4096)
def parse(text: str) -> Formula:
    """The formula of a size as JAX prints it."""
    return _parsed(ast.parse(text.replace("^", "**"), mode="eval").body)


def _parsed(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int(number)):
            return Formula.constant(number)
        case ast.Name(name):
            return Formula.variable(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parsed(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
            return math.prod([_parsed(base)] * power, start=Formula.constant(1))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result: Formula = _OPERATORS[type(op)](_parsed(left), _parsed(right))
            return result
        case ast.Call(ast.Name(function), [left, right]) if function in FUNCTIONS:
            return _applied(function, _parsed(left), _parsed(right))
    raise ValueError(f"{ast.unparse(node)!r} is not a size")
