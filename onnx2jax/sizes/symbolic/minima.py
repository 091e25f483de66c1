"""The least value of a formula, which is how inequalities between sizes are proved."""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

from onnx2jax.sizes.symbolic.formulas import Factor, Formula, Term, constant_divisor

_LONGEST_PERIOD = 1 << 16


@lru_cache(4096)
def least(formula: Formula) -> float:
    """A lower bound. It is exact for sums of variables and their quotients by constants."""
    periodic: dict[str, Formula] = defaultdict(Formula)
    total: float = formula.constant
    for term, coefficient in formula.terms:
        part = Formula(0, ((term, coefficient),))
        if len(part.variables) == 1 and _period(part):
            periodic[min(part.variables)] += part
        else:
            total += _least_product(term) * coefficient if coefficient > 0 else -math.inf
    return total + sum(_least_periodic(part, name) for name, part in periodic.items())


def _period(formula: Formula) -> int:
    """A step of the variables that always changes the formula by the same amount, or else 0."""
    periods = []
    for (factor, *others), _ in formula.terms:
        if others:
            return 0
        if not isinstance(factor, str):
            periods.append(constant_divisor(factor) * _period(factor.left))
    return period if (period := math.lcm(*periods)) <= _LONGEST_PERIOD else 0


def _least_periodic(formula: Formula, variable: str) -> float:
    if not (period := _period(formula)):
        return -math.inf
    values = formula.at({variable: np.arange(1, period + 2)})
    return int(values.min()) if values[-1] >= values[0] else -math.inf


def _least_product(term: Term) -> float:
    bounds = [*map(_least_factor, term)]
    return math.prod(bounds) if len(bounds) == 1 or min(bounds) >= 0 else -math.inf


def _least_factor(factor: Factor) -> float:
    if isinstance(factor, str):
        return 1
    left, right = least(factor.left), least(factor.right)
    if factor.function in ("min", "max"):
        return min(left, right) if factor.function == "min" else max(left, right)
    if left > -math.inf and (divisor := constant_divisor(factor)):
        return left // divisor
    return 0 if right > 0 and (left >= 0 or factor.function == "mod") else -math.inf
