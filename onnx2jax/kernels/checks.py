"""Equations that are there for `checkify` alone. They have no effects, and XLA drops them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Literal, Primitive
from jax.interpreters import partial_eval

from onnx2jax.kernels.loops import largest

_SCOPE = "for_checkify"


def show_nans(y: jax.Array) -> None:
    """For the result of work that `checkify` cannot look into."""
    if y.dtype in (jnp.float16, jnp.bfloat16, jnp.float32):
        with jax.named_scope(_SCOPE):
            lax.add(y, y)


def check(holds: jax.Array, message: str) -> None:
    """As `checkify.debug_check`, whose effect would slow each call and keep an export unsaved."""
    text = message.replace("{", "{{").replace("}", "}}")
    with jax.enable_x64(False):
        jaxpr = jax.make_jaxpr(lambda holds: checkify.debug_check(holds, text))(holds).jaxpr
    *before, eqn = jaxpr.eqns
    computed = [x for x in eqn.invars if not isinstance(x, Literal)]
    first = jaxpr.replace(eqns=before, outvars=computed, effects=set())
    with jax.named_scope(_SCOPE), jax.enable_x64(False):
        values = iter(jax.core.eval_jaxpr(first, [], holds))
        operands = (x.val if isinstance(x, Literal) else next(values) for x in eqn.invars)
        _Check(eqn.primitive).bind(*operands, **eqn.params)


def is_for_checkify(eqn: Any) -> bool:
    return str(eqn.source_info.name_stack).endswith(_SCOPE)


class _Check(Primitive):
    """It passes for `checkify`'s own primitive in the tables of rules, which has no public door."""

    multiple_results = True

    def __init__(self, original: Primitive) -> None:
        super().__init__(original.name)
        self._original = original
        # The original is kept by its effect. Without this, `grad` would drop the check.
        partial_eval.dce_rules.setdefault(self, _kept)

    def abstract_eval(self, *operands: Any, **params: Any) -> Any:
        return [], frozenset()

    def impl(self, *operands: Any, **params: Any) -> Any:
        return []

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def bind(self, *operands: Any, **params: Any) -> Any:
        # The original's rule for a mapped operand would bring its effect back.
        is_mapped = [hasattr(x, "batch_dim") for x in operands]
        joined = (
            largest(x) if mapped else x for x, mapped in zip(operands, is_mapped, strict=True)
        )
        return super().bind(*joined, **params)  # type: ignore[no-untyped-call]


def _kept(*arguments: Any) -> tuple[list[bool], Any]:
    eqn = arguments[-1]  # JAX's versions differ in those before it
    return [True] * len(eqn.invars), eqn
