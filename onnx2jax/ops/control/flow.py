"""JAX's control flow, for branches and bodies that may have faults. Only those that run count."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax

from onnx2jax.kernels import loops
from onnx2jax.lowering.faults import Fault, Faults, earlier

State = TypeVar("State")


def cond(
    faults: Faults,
    flag: jax.Array,
    then: Callable[..., Any],
    otherwise: Callable[..., Any],
    *operands: Any,
) -> Any:
    def branch(function: Callable[..., Any], *operands: Any) -> tuple[Any, Fault]:
        result, fault = faults.isolated(function, *operands)
        return result, fault or faults.none()

    count = faults.count
    result, fault = loops.cond(flag, partial(branch, then), partial(branch, otherwise), *operands)
    faults.add(fault if faults.count > count else None)
    return result


def scan(
    faults: Faults, step: Callable[..., Any], state: State, xs: Any, **options: Any
) -> tuple[State, Any]:
    def one(state: Any, x: Any) -> tuple[Any, tuple[Any, Fault | None]]:
        (state, y), fault = faults.isolated(step, state, x)
        return state, (y, fault)

    state, (ys, each) = loops.scan(one, state, xs, **options)
    faults.add_each(each)
    return state, ys


def while_loop(
    faults: Faults, goes_on: Callable[[Any], jax.Array], step: Callable[[Any], Any], state: State
) -> State:
    """A fault ends the loop, whose own condition may then never fail."""

    def one(carry: tuple[Any, Fault]) -> tuple[Any, Fault]:
        state, fault = faults.isolated(step, carry[0])
        return state, earlier(carry[1], fault) if fault else carry[1]

    count, start = faults.count, loops.settled(one, (state, faults.first or faults.none()))
    state, fault = lax.while_loop(lambda carry: goes_on(carry[0]) & (carry[1][0] == 0), one, start)
    faults.add(fault if faults.count > count else None)
    return state
