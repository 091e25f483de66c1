"""Formulas over operators. The same kind is a rewrite's pattern and its replacement."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, product
from operator import not_
from typing import TYPE_CHECKING, Any, TypeAlias

from onnx2jax.ir import Constant
from onnx2jax.lowering import INTERNAL

if TYPE_CHECKING:
    from onnx2jax.passes.patterns.matching import Matched

#: A number is a constant. In a replacement, so is an array, and a string names a value.
Operand: TypeAlias = "Expression | float | Constant | str"


@dataclass(frozen=True, eq=False)
class Expression:
    """On its own, a variable: it matches any value, and the same one wherever it stands."""

    def where(self, holds: Callable[["Matched"], object]) -> "Expression":
        """Matches only the values for which the function is true."""
        return Where(self, holds)

    def __or__(self, other: "Expression") -> "Expression":
        return Either(self, other)

    def __add__(self, other: Operand) -> "Expression":
        return op.Add(self, other)

    def __radd__(self, other: Operand) -> "Expression":
        return op.Add(other, self)

    def __mul__(self, other: Operand) -> "Expression":
        return op.Mul(self, other)

    def __rmul__(self, other: Operand) -> "Expression":
        return op.Mul(other, self)

    def __sub__(self, other: Operand) -> "Expression":
        return op.Sub(self, other)

    def __truediv__(self, other: Operand) -> "Expression":
        return op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> "Expression":
        return op.Div(other, self)

    def __pow__(self, other: Operand) -> "Expression":
        return op.Pow(self, other)

    def __neg__(self) -> "Expression":
        return op.Neg(self)


@dataclass(frozen=True, eq=False)
class NodeOutput(Expression):
    """A node's output. In a pattern, the node may have more inputs and attributes than these."""

    operator: str
    operands: tuple[Operand, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0

    def output(self, index: int) -> "NodeOutput":
        return replace(self, index=index)

    @cached_property
    def arrangements(self) -> list[Sequence[Operand]]:
        """For a sum or a product, each way to share its terms between a node's two inputs."""
        if self.operator not in ("Add", "Mul"):
            return [self.operands]
        terms = list(_terms(self, self.operator))
        ways = (way for way in product((0, 1), repeat=len(terms)) if 0 < sum(way) < len(terms))
        sides = (
            [tuple(compress(terms, way)), tuple(compress(terms, map(not_, way)))] for way in ways
        )
        pairs = (
            [NodeOutput(self.operator, x) if len(x) > 1 else x[0] for x in pair] for pair in sides
        )
        return [*reversed([*pairs])]


@dataclass(frozen=True, eq=False)
class Near(Expression):
    number: float


@dataclass(frozen=True, eq=False)
class Where(Expression):
    inner: Expression
    holds: Callable[["Matched"], object]


@dataclass(frozen=True, eq=False)
class Either(Expression):
    """The first is tried first."""

    first: Expression
    second: Expression


def _terms(operand: Operand, operator: str) -> Iterator[Operand]:
    if isinstance(operand, NodeOutput) and operand.operator == operator:
        for inner in operand.operands:
            yield from _terms(inner, operator)
    else:
        yield operand


def near(number: float) -> Expression:
    """A float constant that is this number as an exporter may have rounded it."""
    return Near(number)


@dataclass(frozen=True)
class Operators:
    """A domain's operators as functions: `op.Softmax(x, axis=-1)`."""

    domain: str

    def __getattr__(self, op_type: str) -> Callable[..., NodeOutput]:
        operator = f"{self.domain}.{op_type}" if self.domain else op_type
        return lambda *operands, **attributes: NodeOutput(operator, operands, attributes)


op, ours = Operators(""), Operators(INTERNAL)
#: Any value, without a variable for it. NOTHING is an input that the node leaves out.
ANY, NOTHING = Expression(), Expression()
