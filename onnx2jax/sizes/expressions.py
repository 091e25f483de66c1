"""Sizes that are not known while tracing, and what a rule may ask of them."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import jax

from onnx2jax.dtypes import NDArray
from onnx2jax.ir import Node
from onnx2jax.sizes.formulas import Equation, maximum, minimum, rounded_down, select

if TYPE_CHECKING:
    from onnx2jax.sizes.env import ShapeEnv

#: A Python number, a `Size`, or in an export one of JAX's symbolic sizes.
Dim: TypeAlias = Any
#: No axis of a padded tensor is as long, so that the sum of two positions fits an int32.
LONGEST = 2**30
#: For each comparison, an integer that is not negative just where it holds.
EXCESS: dict[Callable[..., Any], Callable[[Dim, Dim], Dim]] = {
    operator.ge: lambda a, b: a - b,
    operator.gt: lambda a, b: a - b - 1,
    operator.le: lambda a, b: b - a,
    operator.lt: lambda a, b: b - a - 1,
}


class NoRule(Exception):
    """A node cannot run while these sizes vary. `reason` completes a sentence about the node."""

    def __init__(self, reason: str, sizes: Iterable[Dim] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.symbols = frozenset[int]().union(*(x.roots for x in sizes if isinstance(x, Size)))
        self.node: Node | None = None

    def __str__(self) -> str:
        return f"{self.node or 'the model'} {self.reason}"


class TooLarge(NoRule):
    """The rules could serve these sizes, but not with such capacities."""


def check_int32(number: int, sizes: Iterable[Dim]) -> None:
    """For the most that the program makes of these sizes, which it holds in 32 bits."""
    if not -(2**31) <= number < 2**31:
        raise TooLarge(f"counts to {number:,} when it is padded, which 32 bits cannot hold", sizes)


def _binary(function: Callable[[Any, Any], Any], *, swapped: bool = False) -> Any:
    def method(self: "Size", other: Dim) -> Dim:
        return self.env.apply(function, *((other, self) if swapped else (self, other)))

    return method


@dataclass(eq=False, slots=True)
class Size:
    """A number that differs between calls. A Python `if` on it holds the program to this call's."""

    env: "ShapeEnv"
    place: int
    #: Its value at each sample, if the env takes any. The first is the hint: its value in the
    #: call being traced.
    samples: NDArray
    #: The places of the symbols that it is computed from.
    roots: frozenset[int]
    #: Whether it depends on values, so that only the running program knows it.
    data_dependent: bool
    equation: Equation | None = None

    __array_ufunc__ = None
    __hash__ = object.__hash__
    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, swapped=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, swapped=True)
    __floordiv__ = _binary(operator.floordiv)
    __rfloordiv__ = _binary(operator.floordiv, swapped=True)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)

    def __neg__(self) -> Dim:
        return self * -1

    def __bool__(self) -> bool:
        if self.data_dependent:
            raise NoRule("makes a choice by a size that depends on values", [self])
        self.env.guard(self, self.samples[0].item())
        return bool(self.samples[0])

    def __index__(self) -> int:
        return fixed(self)

    def __repr__(self) -> str:
        return "?" if self.data_dependent else f"~{self.samples[0]}"


def require(condition: Dim) -> None:
    """The exact program refuses sizes that fail this, or else this one cannot serve them."""
    condition = simplified(condition)
    if not (condition.env.require(condition) if isinstance(condition, Size) else condition):
        raise ValueError("its sizes do not fit together")


def same(a: Dim, b: Dim) -> Dim:
    """The size that both must be."""
    if a is not b and (env := _env_of(a, b)):
        return env.equate(a, b)
    require(a is b or a == b)
    return a


def agree(a: Dim, b: Dim) -> bool:
    return a is b or bool(env.agree(a, b) if (env := _env_of(a, b)) else a == b)


def apply(function: Callable[..., Any], *operands: Dim) -> Dim:
    env = _env_of(*operands)
    return env.apply(function, *operands) if env else function(*operands)


def larger(a: Dim, b: Dim) -> Dim:
    return apply(maximum, a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return apply(minimum, a, b)


def chosen(condition: Dim, a: Dim, b: Dim) -> Dim:
    return apply(select, condition, a, b)


def floor(number: Dim) -> Dim:
    return apply(rounded_down, number)


def ceiling(number: Dim) -> Dim:
    return -floor(-number)


def note_product(*sizes: Dim) -> None:
    """A node does as many multiplications as these sizes multiply to."""
    if env := _env_of(*sizes):
        env.note_product(*sizes)


def holds(condition: Dim) -> bool:
    """Whether it is true in every call."""
    return agree(condition, True)


def simplified(size: Dim) -> Dim:
    return size.env.simplified(size) if isinstance(size, Size) else size


def fixed(size: Dim) -> int:
    """The size, for a node that has no rule if it varies."""
    if isinstance(number := simplified(size), Size):
        raise NoRule("has no rule for padding on an axis that it works along", [number])
    return _plain(number)


def capacity(size: Dim) -> int:
    return size.env.capacity(size) if isinstance(size, Size) else _plain(size)


def _plain(size: Dim) -> int:
    """In an export, a size that no value decides may still be one of JAX's symbolic ones."""
    return cast(int, size) if jax.export.is_symbolic_dim(size) else int(size)


def traced(size: Dim) -> Any:
    return size.env.traced(size) if isinstance(size, Size) else size


def hint(size: Dim) -> Any:
    """Its value in the call being traced, or None if only the program will know."""
    if not isinstance(size, Size):
        return size
    return None if size.data_dependent else size.samples[0]


def is_data_dependent(size: Dim) -> bool:
    return isinstance(size, Size) and size.data_dependent


def is_proved(*sizes: Dim) -> bool:
    """Whether one is a size of a program that has no other to fall back on."""
    return any(isinstance(size, Size) and not size.env.can_fall_back for size in sizes)


def _env_of(*sizes: Dim) -> "ShapeEnv | None":
    return next((size.env for size in sizes if isinstance(size, Size)), None)
