"""Bounds on the finite values of an operator's result, from bounds on those of its operands."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high


Rule = Callable[..., Interval]
ANY = Interval(-math.inf, math.inf)
UNIT = Interval(0, 1)
ZERO = Interval(0, 0)


def spanning(*ends: float) -> Interval:
    return ANY if any(map(math.isnan, ends)) else Interval(float(min(ends)), float(max(ends)))


def hull(*intervals: Interval) -> Interval:
    return spanning(*(end for interval in intervals for end in interval)) if intervals else ZERO


def add(*terms: Interval) -> Interval:
    return spanning(sum(x.low for x in terms), sum(x.high for x in terms))


def negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def multiply(a: Interval, b: Interval) -> Interval:
    return spanning(*(x * y if x and y else 0 for x in a for y in b))


def total(x: Interval, count: float) -> Interval:
    """Of any sum of up to `count` terms."""
    return multiply(x, Interval(0, count))


def absolute(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0), x.magnitude)


def power(base: Interval, exponent: Interval) -> Interval:
    with np.errstate(all="ignore"):
        ends = np.power.outer(np.array(absolute(base), float), np.array(exponent, float))
    size = spanning(*ends.flat)
    return size if base.low >= 0 else hull(size, negate(size))


def divide(a: Interval, b: Interval) -> Interval:
    return ANY if ZERO.within(b) else spanning(*(x / y for x in a for y in b))


def divide_integers(a: Interval, b: Interval) -> Interval:
    sides = [Interval(max(b.low, 1), b.high), Interval(b.low, min(b.high, -1))]
    return hull(*(whole(divide(a, side)) for side in sides if side.low <= side.high))


def whole(x: Interval) -> Interval:
    """After rounding toward zero."""
    return spanning(*np.trunc(x))


def maximum(*operands: Interval) -> Interval:
    return Interval(max(x.low for x in operands), max(x.high for x in operands))


def minimum(*operands: Interval) -> Interval:
    return Interval(min(x.low for x in operands), min(x.high for x in operands))


def _bitwise(a: Interval, b: Interval) -> Interval:
    largest = max(a.high, b.high, -a.low - 1, -b.low - 1)
    limit = 2.0 ** int(largest).bit_length() if largest < 2**64 else math.inf
    return Interval(-limit if min(a.low, b.low) < 0 else 0, limit - 1)


def _bitwise_and(a: Interval, b: Interval) -> Interval:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Interval(0, min(masks)) if masks else _bitwise(a, b)


def _remainder(a: Interval, b: Interval) -> Interval:
    return Interval(0 if min(a.low, b.low) >= 0 else -b.magnitude, b.magnitude)


def _rising(function: Callable[..., Iterable[float]], least: float = -math.inf) -> Rule:
    def rule(x: Interval) -> Interval:
        with np.errstate(all="ignore"):
            return spanning(*function(np.maximum(x, least)))

    return rule


#: For the operators that need no attribute and no shape.
RULES: dict[str, Rule] = {
    "Add": add,
    "Sum": add,
    "Sub": lambda a, b: add(a, negate(b)),
    "Mul": multiply,
    "Div": divide,
    "Pow": power,
    "Mod": _remainder,
    "Neg": negate,
    "Abs": absolute,
    "Max": maximum,
    "Min": minimum,
    "Relu": lambda x: maximum(x, ZERO),
    "Mean": hull,
    "Reciprocal": lambda x: divide(Interval(1, 1), x),
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": _bitwise,
    "BitwiseXor": _bitwise,
    "BitwiseNot": lambda x: add(negate(x), Interval(-1, -1)),
    "Floor": _rising(np.floor),
    "Ceil": _rising(np.ceil),
    "Round": _rising(np.rint),
    "Exp": _rising(np.exp),
    "Sqrt": _rising(np.sqrt, 0),
    "Log": _rising(np.log, math.ulp(0)),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax", "Hardmax"), lambda _: UNIT),
    **dict.fromkeys(("Sign", "Tanh", "Sin", "Cos", "Erf", "Softsign"), lambda _: Interval(-1, 1)),
}
