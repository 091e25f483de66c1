"""Taking repeated and unused steps out of a trace.

A model's layers work out the same masks and positions, and many optional outputs go
unused. XLA would find those too, but only after JAX had traced and lowered them again.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from onnx2jax.kernels import checks


def thinned(jaxpr: Any) -> Any:
    steps, first, renamed = [], dict[Hashable, Any](), dict[Any, Any]()

    def current(variables: list[Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else renamed.get(x, x) for x in variables]

    for step in jaxpr.eqns:
        step = step.replace(invars=current(step.invars))
        if (earlier := first.setdefault(_meaning(step), step)) is step:
            steps.append(step)
        else:
            renamed.update(zip(step.outvars, earlier.outvars, strict=True))
    results, kept = current(jaxpr.outvars), []
    live = {x for x in results if not isinstance(x, Literal)}
    for step in reversed(steps):
        if step.effects or not live.isdisjoint(step.outvars) or checks.is_for_checkify(step):
            live.update(x for x in step.invars if not isinstance(x, Literal))
            kept.append(step)
    return jaxpr.replace(eqns=kept[::-1], outvars=results)


def _meaning(step: Any) -> Hashable:
    """Equal for steps that give the same. A barrier is there to keep things apart."""
    if step.effects or step.primitive.name == "optimization_barrier":
        return object()
    meaning = step.primitive, *map(_operand, step.invars), *step.params.items()
    try:
        hash(meaning)
    except TypeError:
        return object()
    return meaning


def _operand(x: Any) -> Hashable:
    if not isinstance(x, Literal):
        return x  # type: ignore[no-any-return]
    return (x.aval, np.asarray(x.val).tobytes()) if np.size(x.val) <= 1 else id(x.val)
