"""What a lowering may say about symbolic sizes. Outside `Model.export`, it constrains nothing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import jax
from jax import lax

from onnx2jax.errors import Onnx2JaxError
from onnx2jax.sizes.symbolic.constraints import Constraints, is_typical
from onnx2jax.sizes.symbolic.formulas import Formula, parse
from onnx2jax.sizes.symbolic.minima import least
from onnx2jax.support import compat

#: An integer, or one of JAX's symbolic dimensions.
Size: TypeAlias = Any

# JAX compares sizes in a time that is exponential in these, and most so for minima and maxima.
_MOST_CALLS = 8
_DEEPEST = 3
_MOST_CHOICES = 3


class Retrace(Onnx2JaxError):
    """A node needs more of the inputs' sizes. The export starts again, with these constraints."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints


class NeedsFixedSize(ValueError):
    """A node cannot run while these sizes are symbolic."""

    def __init__(self, reason: str, *sizes: Size) -> None:
        super().__init__(reason)
        self.sizes = sizes


class Attempt:
    """One trace of an export."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints
        self.scope = jax.export.SymbolicScope([*map(_inequality, constraints.bounds)])
        #: Whether it knows more than its artefact would check, and so serves only to learn.
        self.is_provisional = False
        self._respelled: dict[Size, Size] = {}

    def learn(self, constraints: Constraints) -> None:
        self.constraints, self.is_provisional, self._respelled = constraints, True, {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ATTEMPT.set(self)
        try:
            yield
        finally:
            _ATTEMPT.reset(token)

    def size(self, formula: Formula) -> Size:
        return jax.export.symbolic_shape(str(formula), scope=self.scope)[0]

    def formula(self, size: Size) -> Formula:
        return self.constraints.simplified(parse(str(size)))

    def respelled(self, size: Size) -> Size:
        if size not in self._respelled:
            self._check_simple(formula := self.formula(size), size)
            result = self.size(formula)
            if len(parse(str(result)).calls) < len(formula.calls):  # JAX has decided a maximum
                result = self.size(self.formula(result))
            self._respelled[size] = result
        return self._respelled[size]

    def _check_simple(self, formula: Formula, size: Size) -> None:
        choices = sum(call.function in ("min", "max") for call in formula.calls)
        is_complex = formula.depth > _DEEPEST or len(formula.calls) > _MOST_CALLS
        if is_complex or choices > _MOST_CHOICES or (choices and formula.depth == _DEEPEST):
            if constraints := self.constraints.with_simpler(formula):
                raise Retrace(constraints)
            raise NeedsFixedSize("the formula for a size grows too complex", size)


def is_satisfiable(constraints: Constraints) -> bool:
    """False if JAX finds a contradiction, which it looks for in its first comparison."""
    try:
        jax.core.max_dim(Attempt(constraints).size(Formula.of("any")), 0)
    except ValueError:
        return False
    return True


def _inequality(bound: str) -> str:
    """As it will read in the artefact's errors."""
    if str(formula := parse(bound)) != bound:
        return f"{bound} >= 0"
    larger = Formula(max(formula.constant, 0), tuple(x for x in formula.terms if x[1] > 0))
    return f"{larger - formula} <= {larger}"


_ATTEMPT = ContextVar[Attempt | None]("attempt", default=None)


def _attempt(*sizes: Size) -> Attempt | None:
    return _ATTEMPT.get() if any(map(jax.export.is_symbolic_dim, sizes)) else None


def simplified(size: Size) -> Size:
    """The size in its normal form, in which equal sizes are mostly spelled alike."""
    return attempt.respelled(size) if (attempt := _attempt(size)) else size


def with_simplified_shape(x: jax.Array) -> jax.Array:
    return respelled(x, tuple(map(simplified, x.shape)))


def respelled(x: jax.Array, shape: tuple[Size, ...]) -> jax.Array:
    """`x`, whose shape is known to equal this one. XLA drops the padding, which comes to 0."""
    if x.shape == shape:
        return x
    config = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, x.dtype.type(0), config)


def is_at_least(size: Size, bound: Size) -> bool:
    """Whether that is known."""
    if (attempt := _attempt(size, bound)) and attempt.constraints.proves(
        attempt.formula(size) - attempt.formula(bound)
    ):
        return True
    try:
        return bool(size >= bound)
    except compat.InconclusiveDimensionOperation:
        return False


def require_at_least(size: Size, bound: Size) -> None:
    if (attempt := _attempt(size, bound)) and not is_at_least(size, bound):
        gap = attempt.formula(size) - attempt.formula(bound)
        if constraints := attempt.constraints.with_nonnegative(gap):
            raise Retrace(constraints)
        raise ValueError(f"it needs {size} to be at least {bound}, which it never is")


def require_equal(a: Size, b: Size, *, alias: bool = True) -> bool:
    """Whether two sizes are equal, after constraining the inputs if that can make them so.

    With `alias`, nodes then get the two spelled alike.
    """
    if a == b or not (attempt := _attempt(a, b)):
        return bool(a == b)
    known, first, second = attempt.constraints, attempt.formula(a), attempt.formula(b)
    if first == second or (not alias and known.proves_equal(first, second)):
        return True
    if constraints := known.with_equal(first, second, alias=alias):
        raise Retrace(constraints)
    return False


def is_negative(index: Size) -> bool:
    """A symbolic index of open sign is held to the sign that it has for inputs of common size."""
    if not (attempt := _attempt(index)):
        return bool(index < 0)
    negative = is_at_least(-1, index) or not (
        is_at_least(index, 0) or is_typical(attempt.formula(index))
    )
    require_at_least(*((-1, index) if negative else (index, 0)))
    return negative


def indicator(size: Size) -> Size:
    """1 if the size is at least 0, and else 0."""
    if attempt := _attempt(size):
        formula = attempt.formula(size)
        if (span := 1 - least(formula) - least(-formula)) < math.inf and not (
            is_at_least(size, 0) or is_at_least(-1, size)
        ):
            return simplified(size // int(span) + 1)  # unlike a minimum, this flattens
    return simplified(jax.core.min_dim(jax.core.max_dim(size + 1, 0), 1))


def allow_empty(size: Size) -> None:
    """Let a cache's length be 0, if it is an input's. JAX's symbols start from 1."""
    if (attempt := _attempt(size)) and str(size) in attempt.constraints.emptiable:
        raise Retrace(attempt.constraints.with_steps(str(size), first=0, step=1))
