"""Finding what a node needs of its symbolic sizes, once its lowering has failed on them."""

import itertools
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.api.exporting import operands
from onnx2jax.ir import Node
from onnx2jax.lowering import Context, is_symbolic
from onnx2jax.lowering.context import Run
from onnx2jax.lowering.faults import IGNORED
from onnx2jax.lowering.values import to_jax
from onnx2jax.padding import Call
from onnx2jax.padding.values import Padded, SizeTensor
from onnx2jax.sizes.env import ShapeEnv
from onnx2jax.sizes.expressions import EXCESS, Dim, NoRule, Size, capacity, require
from onnx2jax.sizes.formulas import maximum, minimum
from onnx2jax.sizes.symbolic import (
    NeedsConstraint,
    is_at_least,
    require_at_least,
    require_comparable,
    require_equal,
)
from onnx2jax.sizes.symbolic.constraints import typical_value

_MOST_TRIALS = 64
_ARITHMETIC: dict[Callable[..., Any], Callable[[Dim, Dim], Dim]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    maximum: jax.core.max_dim,
    minimum: jax.core.min_dim,
}


def require_guards(node: Node, inputs: list[Any], ctx: Context, *, tells_jax: bool) -> None:
    """Run the node's padding rule on stand-ins, and require each of its guards.

    With `tells_jax`, a guard that is proved, but not by JAX, becomes a constraint too.
    """
    env = _ExportEnv(jnp.zeros(0), tells_jax=tells_jax)  # no table fits, so each is zeros
    values = dict(zip(node.inputs, map(env.stand_in, inputs), strict=True))
    _runs(
        Call(node, values, replace(ctx, export=None, faults=IGNORED, trace_cache={}), env).results
    )


def require_by_trial(inputs: list[Any], run: Run) -> None:
    """For what no rule says: make all sizes equal, and part them as far as the lowering allows."""

    def runs(groups: list[list[Dim]]) -> bool:
        firsts = {size: group[0] for group in groups for size in group}
        with suppress(NeedsConstraint):
            return _runs(lambda: run(operands.resized(inputs, firsts)))
        return True

    def parted(groups: list[list[Dim]]) -> list[list[Dim]]:
        for group in groups:
            parts = (x for n in range(1, len(group)) for x in itertools.combinations(group[1:], n))
            for part in itertools.islice(parts, _MOST_TRIALS):
                rest = [size for size in group if size not in part]
                if runs(finer := [*(x for x in groups if x is not group), rest, [*part]]):
                    return parted(finer)
        return groups

    symbolic = operands.symbolic_sizes(inputs)
    numbers = dict.fromkeys(x for x in (*operands.all_sizes(inputs), 1) if isinstance(x, int))
    pinned = ([x, *symbolic] for x in numbers if not runs([[x + 1, *symbolic]]))
    groups = next((parted([x]) for x in itertools.chain([symbolic], pinned) if runs([x])), [])
    for first, size in ((group[0], size) for group in groups for size in group[1:]):
        # If fixed sizes need not be equal, the lowering only lacks a number: the user's choice.
        number = first if isinstance(first, int) else 2
        if not runs([[number, *symbolic], [number + 1, size]]):
            require_equal(first, size)


def _runs(function: Callable[[], object]) -> bool:
    try:
        function()
    except NeedsConstraint:
        raise
    except Exception:
        return False
    return True


@dataclass(eq=False)
class _ExportEnv(ShapeEnv):
    """Its sizes stand for JAX's symbolic ones. A call that fails a guard is refused."""

    can_fall_back = True
    tells_jax: bool = False

    def __post_init__(self) -> None:
        self._sizes: dict[Dim, Size] = {}
        # By place: a size's symbolic size, and what makes a condition hold. Some have neither.
        self._symbolic: dict[int, Dim] = {}
        self._requirements: dict[int, Callable[[], object]] = {}

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self.stand_in, value)]
        if operands.holds_ratios(value):
            return to_jax(value)
        if is_symbolic(value):
            return SizeTensor.of([*map(self._size, value.flat)], value.shape, np.int64)
        if not operands.symbolic_sizes(value):
            return value
        shape = tuple(map(self._size, value.shape))
        return Padded(jnp.zeros([*map(capacity, shape)], value.dtype), shape)

    def apply(self, function: Callable[..., Any], *sizes: Dim) -> Dim:
        symbolic = self._unwrapped(*sizes)
        if symbolic and function in _ARITHMETIC:
            return self._size(_ARITHMETIC[function](*symbolic))
        with np.errstate(all="ignore"):
            hint = function(*(x.samples if isinstance(x, Size) else x for x in sizes))
        if symbolic and function in EXCESS:
            excess = EXCESS[function](*symbolic)
            if (holds := is_at_least(excess, 0)) and self.tells_jax:
                require_comparable(excess, 0)
            if holds or is_at_least(-1, excess):
                return holds
            self._requirements[len(self.places)] = partial(require_at_least, excess, 0)
        elif symbolic and function is operator.eq:
            self._requirements[len(self.places)] = partial(require_equal, *symbolic, alias=False)
        return self._new(hint)

    def require(self, condition: Size) -> bool:
        if requirement := self._requirements.get(condition.place):
            requirement()
        return True

    def equate(self, a: Dim, b: Dim) -> Dim:
        if (symbolic := self._unwrapped(a, b)) and not require_equal(*symbolic):
            raise NoRule("has sizes that are never equal")
        return a

    def agree(self, a: Dim, b: Dim) -> bool:
        return a is b

    def simplified(self, size: Size) -> Dim:
        return size

    def guard(self, size: Size, value: Dim) -> None:
        """The rule's choices do not bind the lowering."""

    def capacity(self, size: Size) -> int:
        require(size >= 0)
        return max(int(size.samples[0]), 1)

    def count(self, value: jax.Array, most: int, flags: object = None) -> Dim:
        raise NoRule("has a size that depends on values")

    def _size(self, symbolic: Dim) -> Dim:
        if not jax.export.is_symbolic_dim(symbolic):
            return symbolic
        if symbolic not in self._sizes:
            hint = typical_value(symbolic.scope.formula(symbolic))
            # A rule would take a size whose hint is 1 to broadcast, and hold it to that.
            size = self._sizes[symbolic] = self._new([2 if hint == 1 else hint])
            self._symbolic[size.place] = symbolic
        return self._sizes[symbolic]

    def _new(self, hint: Any) -> Size:
        self.places.append(size := Size(self, len(self.places), np.array(hint), frozenset(), False))
        return size

    def _unwrapped(self, *sizes: Dim) -> list[Dim]:
        """The same as integers and symbolic sizes, or nothing if one is neither."""
        found = [self._symbolic.get(x.place) if isinstance(x, Size) else x for x in sizes]
        return [] if any(x is None or isinstance(x, float) for x in found) else found
