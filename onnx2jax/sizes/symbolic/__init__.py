"""What a lowering may say about symbolic sizes. Outside `Model.export`, it constrains nothing.

JAX takes two sizes for equal only if they are spelled alike, and its comparisons slow down
exponentially as divisions nest. So each size that a node makes is rewritten in one flat form.
Where a node needs more than is known, the export adds a constraint and traces again.
"""

import math

import jax
from jax import lax

from onnx2jax.errors import Onnx2JaxError
from onnx2jax.sizes.expressions import Dim
from onnx2jax.sizes.symbolic.constraints import Constraints, is_typical
from onnx2jax.sizes.symbolic.formulas import Formula, parse
from onnx2jax.sizes.symbolic.minima import least
from onnx2jax.support import compat

# JAX compares sizes in a time that is exponential in these, and most so for minima and maxima.
_MOST_APPLICATIONS = 8
_DEEPEST = 3
_MOST_CHOICES = 3


class NeedsConstraint(Onnx2JaxError):
    """A node needs more of the inputs' sizes. It runs again, under these constraints."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints = constraints


class NeedsFixedSize(ValueError):
    """A node cannot run while these sizes are symbolic."""

    def __init__(self, reason: str, *sizes: Dim) -> None:
        super().__init__(reason)
        self.sizes = sizes


class ExportScope(jax.export.SymbolicScope):
    """The scope of one trace of an export. Each symbolic size leads here, by its `scope`."""

    def __init__(self, constraints: Constraints) -> None:
        super().__init__([*map(_inequality, constraints.bounds)])
        self.constraints = constraints
        #: False once the trace has ended. Its sizes live on in the artefact, as ordinary ones.
        self.is_tracing = True
        #: Whether it has gained constraints that JAX does not know, so that the trace is of no use.
        self.is_stale = False
        self._simplified: dict[Dim, Dim] = {}

    def constrain(self, constraints: Constraints) -> None:
        self.constraints, self.is_stale, self._simplified = constraints, True, {}

    def size(self, formula: Formula) -> Dim:
        return jax.export.symbolic_shape(str(formula), scope=self)[0]

    def formula(self, size: Dim) -> Formula:
        return self.constraints.simplified(parse(str(size)))

    def gap(self, size: Dim, bound: Dim) -> Formula:
        return self.formula(size) - self.formula(bound)

    def simplified(self, size: Dim) -> Dim:
        if size not in self._simplified:
            self._check_simple(formula := self.formula(size), size)
            result = self.size(formula)
            # JAX may have decided a maximum.
            if len(parse(str(result)).applications) < len(formula.applications):
                result = self.size(self.formula(result))
            self._simplified[size] = result
        return self._simplified[size]

    def _check_simple(self, formula: Formula, size: Dim) -> None:
        choices = sum(x.function in ("min", "max") for x in formula.applications)
        is_complex = formula.depth > _DEEPEST or len(formula.applications) > _MOST_APPLICATIONS
        if is_complex or choices > _MOST_CHOICES or (choices and formula.depth == _DEEPEST):
            if constraints := self.constraints.with_simpler(formula):
                raise NeedsConstraint(constraints)
            raise NeedsFixedSize("the formula for a size grows too complex", size)


def is_satisfiable(constraints: Constraints) -> bool:
    """False if JAX finds a contradiction, which it looks for in its first comparison."""
    try:
        jax.core.max_dim(ExportScope(constraints).size(Formula.variable("any")), 0)
    except ValueError:
        return False
    return True


def _inequality(bound: str) -> str:
    """As it will read in the artefact's errors."""
    if str(formula := parse(bound)) != bound:
        return f"{bound} >= 0"
    larger = Formula.total(term for term in formula.terms if term[1] > 0)
    return f"{larger - formula} <= {larger}"


def _scope(*sizes: Dim) -> ExportScope | None:
    scope = next((size.scope for size in sizes if jax.export.is_symbolic_dim(size)), None)
    return scope if isinstance(scope, ExportScope) and scope.is_tracing else None


def simplified(size: Dim) -> Dim:
    """The size in its normal form, in which equal sizes are mostly spelled alike."""
    return scope.simplified(size) if (scope := _scope(size)) else size


def with_simplified_shape(x: jax.Array) -> jax.Array:
    return with_shape(x, tuple(map(simplified, x.shape)))


def with_shape(x: jax.Array, shape: tuple[Dim, ...]) -> jax.Array:
    """`x`, whose shape is known to equal this one. XLA drops the padding, which comes to 0."""
    if x.shape == shape:
        return x
    config = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, x.dtype.type(0), config)


def is_at_least(size: Dim, bound: Dim) -> bool:
    """Whether that is known."""
    if (scope := _scope(size, bound)) and scope.constraints.proves(scope.gap(size, bound)):
        return True
    return _jax_proves(size, bound)


def _jax_proves(size: Dim, bound: Dim) -> bool:
    try:
        return bool(size >= bound)
    except compat.InconclusiveDimensionOperation:
        return False


def require_at_least(size: Dim, bound: Dim) -> None:
    if (scope := _scope(size, bound)) and not is_at_least(size, bound):
        if constraints := scope.constraints.with_nonnegative(scope.gap(size, bound)):
            raise NeedsConstraint(constraints)
        raise ValueError(f"it needs {size} to be at least {bound}, which it never is")


def require_comparable(size: Dim, bound: Dim) -> None:
    """Like `require_at_least`, for a comparison that JAX will make. It proves less than we do."""
    require_at_least(size, bound)
    if not (scope := _scope(size, bound)) or scope.is_stale or _jax_proves(size, bound):
        return
    if constraints := scope.constraints.with_bound(str(size - bound)):
        raise NeedsConstraint(constraints)


def require_equal(a: Dim, b: Dim, *, alias: bool = True) -> bool:
    """Whether two sizes are equal, after constraining the inputs if that can make them so.

    With `alias`, nodes then get the two spelled alike.
    """
    if a == b or not (scope := _scope(a, b)):
        return bool(a == b)
    known, first, second = scope.constraints, scope.formula(a), scope.formula(b)
    if first == second or (not alias and known.proves_equal(first, second)):
        return True
    if constraints := known.with_equal(first, second, alias=alias):
        raise NeedsConstraint(constraints)
    return False


def is_negative(index: Dim) -> bool:
    """A symbolic index of open sign is held to the sign that it has for inputs of common size."""
    if not (scope := _scope(index)):
        return bool(index < 0)
    negative = is_at_least(-1, index) or not (
        is_at_least(index, 0) or is_typical(scope.formula(index))
    )
    require_at_least(*((-1, index) if negative else (index, 0)))
    return negative


def indicator(size: Dim) -> Dim:
    """1 if the size is at least 0, and else 0."""
    if scope := _scope(size):
        formula = scope.formula(size)
        if (span := 1 - least(formula) - least(-formula)) < math.inf and not (
            is_at_least(size, 0) or is_at_least(-1, size)
        ):
            return simplified(size // int(span) + 1)  # unlike a minimum, this flattens
    return simplified(jax.core.min_dim(jax.core.max_dim(size + 1, 0), 1))


def allow_empty(size: Dim) -> None:
    """Let a cache's length be 0, if it is an input's. JAX's symbols start from 1."""
    if (scope := _scope(size)) and str(size) in scope.constraints.emptiable:
        raise NeedsConstraint(scope.constraints.with_steps(str(size), first=0, step=1))
