"""A primitive that calls a function with JAX's x64 flag on, under any transformation.

The flag alone would not do: JAX differentiates, maps and lowers a trace after it has been reset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

#: From some arrays to a list of others. It closes over no tracer.
Function: TypeAlias = Callable[..., Sequence[Any]]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def _with_x64(rule: _Rule) -> _Rule:
    return cast(_Rule, lambda *args, **params: jax.enable_x64(True)(rule)(*args, **params))


@dataclass(frozen=True, eq=False, repr=False)
class _Body:
    """A closed jaxpr, hidden from JAX, which would look into it with the flag off."""

    closed: Any

    def function(self, *operands: Any) -> list[Any]:
        return list(jaxpr_as_fun(self.closed)(*operands))

    def __repr__(self) -> str:
        return str(self.closed)


@_with_x64
def in_64_bits(function: Function, *operands: Any) -> list[jax.Array]:
    return list(_scope.bind(*operands, body=_Body(jax.make_jaxpr(function)(*operands))))


@_with_x64
def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, body: _Body) -> Any:
    # An export's symbolic sizes come in the caller's 32 bits.
    wide = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in ctx.dim_var_values]
    inner = ctx.replace(dim_var_values=sizes)
    results = mlir.lower_fun(body.function, multiple_results=True)(inner, *operands)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, body: _Body) -> Any:
    results = in_64_bits(jax.vmap(body.function, tuple(axes)), *operands)
    return results, [0] * len(results)


def _of_some(body: _Body, operands: Sequence[Any], places: Sequence[int]) -> Function:
    """The body's float results, as a function of the operands in these places."""

    def function(*some: Any) -> list[Any]:
        given = dict(zip(places, some, strict=True))
        results = body.function(*(given.get(at, x) for at, x in enumerate(operands)))
        return [*filter(_is_inexact, results)]

    return function


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, np.inexact)


@_with_x64
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, body: _Body) -> Any:
    """The tangents' call repeats the work, so that no wide value need leave. XLA merges the two."""
    moving = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]
    count, results = len(primals), _scope.bind(*primals, body=body)

    def pushed(*operands: Any) -> Any:
        function = _of_some(body, operands[:count], moving)
        return jax.jvp(function, [operands[at] for at in moving], [*operands[count:]])[1]

    given = [*primals, *(tangents[at] for at in moving)]
    found = iter(in_64_bits(pushed, *given) if any(map(_is_inexact, results)) else ())
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [next(found) if _is_inexact(zero.aval) else zero for zero in zeros]


@_with_x64
def _transpose(cotangents: Sequence[Any], *operands: Any, body: _Body) -> list[Any]:
    linear = {at: x.aval for at, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {at: x for at, x in enumerate(operands) if at not in linear}
    given = {at: x for at, x in enumerate(cotangents) if type(x) is not ad.Zero}
    kinds = [aval.to_tangent_aval() for aval in body.closed.out_avals]
    places, count = [*known], len(operands)
    chosen = [*given]

    def pulled(*arrays: Any) -> Any:
        fixed = dict(zip(places, arrays, strict=False))
        function = _of_some(body, [*map(fixed.get, range(count))], [*linear])
        _, pull = jax.vjp(function, *map(_zeros, linear.values()))
        own = dict(zip(chosen, arrays[len(places) :], strict=True))
        return pull([own[at] if at in own else _zeros(kind) for at, kind in enumerate(kinds)])

    found = dict(zip(linear, in_64_bits(pulled, *known.values(), *given.values()), strict=True))
    return [*map(found.get, range(count))]


def _zeros(aval: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(aval))


_scope = Primitive("in_64_bits")
_scope.multiple_results = True
_scope.def_impl(_with_x64(lambda *operands, body: body.function(*operands)))
_scope.def_effectful_abstract_eval(
    lambda *operands, body: (body.closed.out_avals, body.closed.effects)
)
mlir.register_lowering(_scope, _lower)
ad.primitive_jvps[_scope] = _jvp
ad.primitive_transposes[_scope] = _transpose
batching.primitive_batchers[_scope] = _batch
