"""A primitive that calls a function with JAX's x64 flag on, under any transformation.

The flag alone would not do: JAX differentiates, maps and lowers a trace after it has been reset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from onnx2jax.kernels.native.primitive import with_operands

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
    module = ctx.module_context
    if sizes:  # a function that JAX has cached takes them in the width that it first had
        module = module.replace(lowering_cache={}, cached_primitive_lowerings={})
    inner = ctx.replace(dim_var_values=sizes, module_context=module)
    results = mlir.lower_fun(body.function, multiple_results=True)(inner, *operands)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, body: _Body) -> Any:
    results = in_64_bits(jax.vmap(body.function, tuple(axes)), *operands)
    return results, [0] * len(results)


def _floats(body: _Body, operands: Sequence[Any]) -> list[Any]:
    return [*filter(_is_inexact, body.function(*operands))]


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, np.inexact)


@_with_x64
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, body: _Body) -> Any:
    """The tangents' call repeats the work, so that no wide value need leave. XLA merges the two."""
    moving = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]
    count, results = len(primals), _scope.bind(*primals, body=body)

    def pushed(*operands: Any) -> Any:
        function = partial(with_operands, partial(_floats, body), operands[:count])
        steps = dict(zip(moving, operands[count:], strict=True))
        return jax.jvp(function, [{at: operands[at] for at in moving}], [steps])[1]

    given = [*primals, *(tangents[at] for at in moving)]
    found = iter(in_64_bits(pushed, *given) if any(map(_is_inexact, results)) else ())
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [next(found) if _is_inexact(zero.aval) else zero for zero in zeros]


@_with_x64
def _transpose(cotangents: Sequence[Any], *operands: Any, body: _Body) -> list[Any]:
    linear = {at: x.aval for at, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [at for at in range(len(operands)) if at not in linear]
    pairs = zip(cotangents, body.closed.out_avals, strict=True)
    given = [ad.instantiate_zeros(x) for x, result in pairs if _is_inexact(result)]
    count = len(operands)

    def pulled(*arrays: Any) -> Any:
        fixed = dict(zip(known, arrays, strict=False))
        function = partial(with_operands, partial(_floats, body), [*map(fixed.get, range(count))])
        zeros = {at: ad.instantiate_zeros(ad.Zero(aval)) for at, aval in linear.items()}
        return jax.tree.leaves(jax.vjp(function, zeros)[1]([*arrays[len(known) :]]))

    results = in_64_bits(pulled, *(operands[at] for at in known), *given)
    return [*map(dict(zip(linear, results, strict=True)).get, range(count))]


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
