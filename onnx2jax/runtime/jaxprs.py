"""Working on a jaxpr, JAX's record of a trace: running single equations, and dropping some."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from onnx2jax.kernels import checks


def arguments(closed: Any, operands: Sequence[Any]) -> dict[Any, Any]:
    """The values of a closed jaxpr's variables before its first equation."""
    given = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(given, [*closed.consts, *operands], strict=True))


def read(values: Mapping[Any, Any], atoms: Iterable[Any]) -> list[Any]:
    return [x.val if isinstance(x, Literal) else values[x] for x in atoms]


def variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (x for x in atoms if not isinstance(x, Literal))


def reads(eqns: Iterable[Any]) -> Iterator[Any]:
    return variables(x for eqn in eqns for x in eqn.invars)


def bind(eqn: Any, values: dict[Any, Any]) -> None:
    """Run the equation, and add its results to `values`."""
    primitive = eqn.primitive
    with in_scope_of(eqn), eqn.ctx.manager:
        y = primitive.bind(*read(values, eqn.invars), **primitive.get_bind_params(eqn.params))
    values.update(zip(eqn.outvars, y if primitive.multiple_results else [y], strict=True))


def evaluate(
    eqns: Iterable[Any], inputs: Sequence[Any], outputs: Sequence[Any], *operands: Any
) -> list[Any]:
    """Some equations as a function from the variables `inputs` to the variables `outputs`."""
    values = dict(zip(inputs, operands, strict=True))
    for eqn in eqns:
        bind(eqn, values)
    return read(values, outputs)


def in_scope_of(eqn: Any) -> AbstractContextManager[Any]:
    """Profiles and errors name an equation's node by its scope."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    scope: AbstractContextManager[Any]
    scope = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    return scope


def cse_and_dce(jaxpr: Any) -> Any:
    """Without repeated equations, such as each layer's mask, and without unused ones.

    XLA would find those too, but only after JAX had traced and lowered them again.
    """
    eqns, first, renamed = [], dict[Hashable, Any](), dict[Any, Any]()

    def current(atoms: list[Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else renamed.get(x, x) for x in atoms]

    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=current(eqn.invars))
        if (earlier := first.setdefault(_meaning(eqn), eqn)) is eqn:
            eqns.append(eqn)
        else:
            renamed.update(zip(eqn.outvars, earlier.outvars, strict=True))
    results, kept = current(jaxpr.outvars), []
    live = set(variables(results))
    for eqn in reversed(eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars) or checks.is_for_checkify(eqn):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1], outvars=results)


def _meaning(eqn: Any) -> Hashable:
    """Equal for equations that give the same. A barrier is there to keep things apart."""
    if eqn.effects or eqn.primitive.name == "optimization_barrier":
        return object()
    meaning = eqn.primitive, *map(_operand, eqn.invars), *eqn.params.items()
    try:
        hash(meaning)
    except TypeError:
        return object()
    return meaning


def _operand(x: Any) -> Hashable:
    if not isinstance(x, Literal):
        return x  # type: ignore[no-any-return]
    return (x.aval, np.asarray(x.val).tobytes()) if np.size(x.val) <= 1 else id(x.val)
