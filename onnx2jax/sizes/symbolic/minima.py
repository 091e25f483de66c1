"""The least value of a formula, which is how inequalities between sizes are proved."""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

from onnx2jax.sizes.symbolic.formulas import Application, Formula

_LONGEST_PERIOD = 1 << 16


@lru_cache(4096)
def least(formula: Formula) -> float:
    """A lower bound. It is exact for sums of symbols and their quotients by constants."""
    periodic: dict[str, Formula] = defaultdict(Formula)
    total: float = 0
    for factors, coefficient in formula.terms:
        part = Formula(((factors, coefficient),))
        if len(part.symbols) == 1 and _period(part):
            periodic[min(part.symbols)] += part
        elif coefficient > 0 or not factors:
            total += _least_product(factors) * coefficient
        else:
            return -math.inf
    return total + sum(_least_periodic(part, symbol) for symbol, part in periodic.items())


def _period(formula: Formula) -> int:
    """A step of the symbols that always changes the formula by the same amount, or else 0."""
    if any(len(factors) > 1 for factors, _ in formula.terms):
        return 0
    periods = (x.divisor * _period(x.left) for x in formula.variables if isinstance(x, Application))
    return period if (period := math.lcm(*periods)) <= _LONGEST_PERIOD else 0


def _least_periodic(formula: Formula, symbol: str) -> float:
    if not (period := _period(formula)):
        return -math.inf
    values = formula.at({symbol: np.arange(1, period + 2)})
    return int(values.min()) if values[-1] >= values[0] else -math.inf


def _least_product(factors: tuple[str, ...]) -> float:
    bounds = [*map(_least_factor, factors)]
    return math.prod(bounds) if len(bounds) < 2 or min(bounds) >= 0 else -math.inf


def _least_factor(x: str) -> float:
    if not isinstance(x, Application):
        return 1
    left, right = least(x.left), least(x.right)
    if x.function in ("min", "max"):
        return min(left, right) if x.function == "min" else max(left, right)
    if left > -math.inf and x.divisor:
        return left // x.divisor
    return 0 if right > 0 and (left >= 0 or x.function == "mod") else -math.inf
