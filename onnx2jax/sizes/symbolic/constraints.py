"""What is known of an export's input sizes, and the least that must be added for a node to run.

The artefact checks all of it when it is called. So a guess made here may refuse an input that the
model takes, but cannot give a wrong result.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnx2jax.sizes.symbolic.formulas import Application, Formula, parse
from onnx2jax.sizes.symbolic.minima import least

#: The values of a symbol that are tried, to find the pattern in those that a node takes.
_TRIED = np.arange(1, 1 << 17)
_TYPICAL = 64
_MOST_CHOICES = 6


@dataclass(frozen=True)
class Constraints:
    #: The size of each dynamic dimension of the inputs, by its name.
    sizes: Mapping[str, Formula]
    #: The symbols that may stand for the length of a cache, which may be empty.
    emptiable: frozenset[str] = frozenset()
    #: Expressions that are at least 0, spelled as JAX is to be told.
    bounds: tuple[str, ...] = ()
    #: Sizes that the bounds make equal to others, which take their place.
    aliases: Mapping[Formula, Formula] = field(default_factory=dict)
    #: Symbols that are gone from `sizes`, in terms of those that are left.
    solved: Mapping[str, Formula] = field(default_factory=dict)
    #: How often a symbol has changed its meaning. Older formulas are void from then on.
    revision: int = 0

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset(self._dimension_of)

    def proves(self, formula: Formula) -> bool:
        """Whether it is known to be at least 0."""
        return any(least(formula - bound) >= 0 for bound in (Formula(), *map(parse, self.bounds)))

    def proves_equal(self, a: Formula, b: Formula) -> bool:
        return self.proves(a - b) and self.proves(b - a)

    def simplified(self, formula: Formula) -> Formula:
        def decided(factor: str) -> Formula | None:
            return next((x for x, needs in _choices(factor) if self.proves(needs)), None)

        formula = formula.rewritten(self.solved.get).rewritten(decided)
        while formula in self.aliases:
            formula = self.aliases[formula]
        return formula

    def dimensions_in(self, symbols: frozenset[str]) -> list[str]:
        """The first dimension whose size each of the symbols is solved from."""
        found = (self._dimension_of.get(symbol) for symbol in symbols)
        return sorted(filter(None, found), key=list(self.sizes).index)

    def is_narrower_than(self, other: "Constraints") -> bool:
        """Whether it adds a fixed size or a rule on remainders, beyond equal axes and limits."""
        changed = [size for name, size in self.sizes.items() if size != other.sizes[name]]
        added = (parse(bound) for bound in self.bounds if bound not in other.bounds)
        return any(bound.applications for bound in added) or any(
            not size.symbols or size.coefficients[0] > 1 for size in changed
        )

    def with_bound(self, text: str) -> "Constraints | None":
        """With this expression at least 0, as it is spelled. None if that is no news."""
        return None if text in self.bounds else replace(self, bounds=(*self.bounds, text))

    def with_nonnegative(self, formula: Formula) -> "Constraints | None":
        """None if it cannot be."""
        if self.proves(-formula - 1):
            return None
        return self._stepped(formula, equal=False) or self.with_bound(str(formula))

    def with_equal(self, a: Formula, b: Formula, *, alias: bool) -> "Constraints | None":
        """None if they cannot be. With `alias`, the two are also spelled alike from then on."""
        if a == b or self.proves((gap := a - b) - 1) or self.proves(-gap - 1):
            return None
        if not self.proves_equal(a, b) and (
            solved := self._solved(gap) or self._chosen(a, b) or self._stepped(gap, equal=True)
        ):
            return solved
        if len(gap.symbols) == 1 and gap.at({min(gap.symbols): _TRIED}).all():
            return None
        needed = [str(x) for x in (gap, -gap) if not self.proves(x)]
        new, old = sorted((a, b), key=_awkwardness)
        aliases = {**self.aliases, old: new} if alias else self.aliases
        return replace(self, bounds=(*self.bounds, *needed), aliases=aliases)

    def with_simpler(self, formula: Formula) -> "Constraints | None":
        """With its innermost `min` or `max` decided, as for common inputs that leave it over 1."""
        sizes = (_TYPICAL, _TYPICAL // 4, _TYPICAL**2, _TYPICAL**3)
        size = next((size for size in sizes if abs(_with_all(formula, size)) > 1), sizes[-1])
        needs = (need for x in formula.applications for _, need in _choices(x))
        return next((self.with_nonnegative(x) for x in needs if _with_all(x, size) >= 0), None)

    def with_steps(self, symbol: str, first: int, step: int) -> "Constraints":
        """The symbol takes the values first, first + step, ... as a new one counts from 1.

        Unlike a bound, this lets JAX see that a product of such sizes is not negative.
        """
        name = symbol if symbol.endswith("_k") else f"{symbol}_k"
        while name != symbol and name in self._dimension_of:
            name += "_k"
        stepped = self._substituted(symbol, (Formula.variable(name) - 1) * step + first)
        return replace(stepped, solved={}, revision=self.revision + 1)

    @cached_property
    def _dimension_of(self) -> dict[str, str]:
        """For each symbol, in the order of the inputs."""
        simplest = sorted(self.sizes, key=lambda name: len(self.sizes[name].symbols))
        found: dict[str, str] = {}
        for name in simplest:
            for symbol in sorted(self.sizes[name].symbols):
                found.setdefault(symbol, name)
        return found

    def _substituted(self, symbol: str, value: Formula) -> "Constraints":
        """Whatever else was known of the symbol is found again, in its new terms."""
        rule = {symbol: value}
        sizes = {name: size.rewritten(rule.get) for name, size in self.sizes.items()}
        solved = {name: x.rewritten(rule.get) for name, x in self.solved.items()} | rule
        bounds = tuple(bound for bound in self.bounds if symbol not in parse(bound).symbols)
        aliases = {} if bounds != self.bounds else self.aliases  # they rest on the bounds
        emptiable = self.emptiable - {symbol}
        return Constraints(sizes, emptiable, bounds, aliases, solved, self.revision)

    def _solved(self, gap: Formula) -> "Constraints | None":
        """With a symbol put in terms of the others, as in `total = past + new`."""
        options = [
            (symbol, value)
            for symbol in reversed(self._dimension_of)
            for value in (Formula.variable(symbol) - gap, Formula.variable(symbol) + gap)
            if symbol not in value.symbols and all(k > 0 for k in value.coefficients)
        ]
        best = min(options, key=lambda option: least(option[1]) < 1, default=None)
        return best and self._substituted(*best)

    def _chosen(self, a: Formula, b: Formula) -> "Constraints | None":
        """With a bound that decides a `min` or a `max`, as for a table cut to a length."""
        options = []
        count = sum(any(_choices(x)) for x in (a - b).applications)
        for sides in itertools.product((0, 1), repeat=min(count, _MOST_CHOICES)):
            size, gap, needs = a, a - b, []
            for side in sides:
                if chosen := next((x for x in gap.applications if any(_choices(x))), None):
                    value, need = [*_choices(chosen)][side]
                    rule: dict[str, Formula] = {chosen: value}
                    size, gap = size.rewritten(rule.get), gap.rewritten(rule.get)
                    needs.append(need)
            # Empty tensors always match, but are not what the model is for.
            if needs and gap == Formula() != size and not any(self.proves(-x - 1) for x in needs):
                options.append(needs)
        best = min(options, key=lambda needs: sum(not is_typical(x) for x in needs), default=())
        return next((self.with_nonnegative(x) for x in best if not self.proves(x)), None)

    def _stepped(self, formula: Formula, *, equal: bool) -> "Constraints | None":
        """With the only symbol held to its values that work, if they are evenly spaced."""
        if len(formula.symbols) != 1:
            return None
        [symbol] = formula.symbols
        values = formula.at({symbol: _TRIED})
        fitting = _TRIED[values == 0 if equal else values >= 0]
        if len(fitting) == 1 and equal:
            return self._substituted(symbol, Formula.constant(int(fitting[0])))
        if not 1 < len(fitting) < len(_TRIED):
            return None
        first, step = int(fitting[0]), int(fitting[1] - fitting[0])
        is_even = np.array_equal(fitting, _TRIED[first - 1 :: step])
        return self.with_steps(symbol, first, step) if is_even else None


def typical_value(formula: Formula) -> int:
    """For inputs of a common size."""
    return _with_all(formula, _TYPICAL)


def is_typical(formula: Formula) -> bool:
    """Whether it is at least 0 for inputs of a common size, or above 0 for the smallest."""
    return typical_value(formula) >= 0 or _with_all(formula, 1) > 0


def _with_all(formula: Formula, size: int) -> int:
    return int(formula.at(dict.fromkeys(formula.symbols, size)))


def _choices(factor: str) -> Iterator[tuple[Formula, Formula]]:
    """Each operand of a `min` or a `max`, with what is at least 0 when it is the result."""
    if isinstance(factor, Application) and factor.function in ("min", "max"):
        lead = (factor.left - factor.right) * (1 if factor.function == "max" else -1)
        yield from ((factor.left, lead), (factor.right, -lead))


def _awkwardness(size: Formula) -> tuple[int, ...]:
    """A size with a common factor is better, since later divisions then come out even."""
    common = math.gcd(*(k for _, k in size.terms))
    return bool(size.symbols), len(size.applications), -common, len(str(size))
