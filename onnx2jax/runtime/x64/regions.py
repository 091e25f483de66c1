"""Cutting a trace into regions that hold 64-bit values, and ordinary equations between them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from onnx2jax import dtypes
from onnx2jax.kernels import checks
from onnx2jax.runtime.jaxprs import (
    arguments,
    bind,
    cse_and_dce,
    evaluate,
    in_scope_of,
    read,
    reads,
    variables,
)
from onnx2jax.runtime.x64.scope import in_64_bits


def with_64_bits(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as it is with the x64 flag on. Its 32-bit equations stay in plain view."""
    operands = jax.tree.leaves(args)
    with jax.enable_x64(True):
        nested, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        closed = jax.make_jaxpr(partial(_inlined, nested))(*operands)
    jaxpr, values = cse_and_dce(closed.jaxpr), arguments(closed, operands)
    readers = Counter([*reads(jaxpr.eqns), *variables(jaxpr.outvars)])
    for part in _parts(jaxpr.eqns):
        if not isinstance(part, list):
            bind(part, values)
            continue
        defined = dict.fromkeys(x for eqn in part for x in eqn.outvars)
        own = Counter(reads(part))
        inputs = [x for x in own if x not in defined]
        outputs = [x for x in defined if readers[x] > own[x]]
        results = in_64_bits(partial(evaluate, part, inputs, outputs), *read(values, inputs))
        values.update(zip(outputs, results, strict=True))
        for y in results:
            checks.show_nans(y)
    return jax.tree.unflatten(jax.tree.structure(shapes), read(values, jaxpr.outvars))


def _parts(eqns: Sequence[Any]) -> Iterator[Any]:
    """Ordinary equations, and regions as lists of equations, in an order in which they can run.

    A region stays open while a wide value of its own has yet to be read. An ordinary equation that
    depends on it waits until then, and joins it only if it lies between two of its equations.
    """
    last_reads = {x: at for at, eqn in enumerate(eqns) for x in reads([eqn])}
    waiting: list[Any] = []
    defined, end = set[Any](), 0
    for at, eqn in enumerate(eqns):
        if not _is_wide(eqn) and defined.isdisjoint(reads([eqn])):
            yield eqn
            continue
        waiting.append(eqn)
        defined.update(eqn.outvars)
        end = max([end, *(last_reads.get(x, at) for x in eqn.outvars if _has_64_bits(x))])
        if end <= at:
            yield from _split(waiting)
            waiting, defined = [], set()


def _split(eqns: Sequence[Any]) -> list[Any]:
    region, after, needed = [], [], set[Any]()
    for eqn in reversed(eqns):
        if _is_wide(eqn) or not needed.isdisjoint(eqn.outvars):
            region.append(eqn)
            needed.update(reads([eqn]))
        else:
            after.append(eqn)
    return [region[::-1], *after[::-1]]


def _is_wide(eqn: Any) -> bool:
    if any(map(_has_64_bits, (*eqn.invars, *eqn.outvars))):
        return True
    return any(_is_wide(x) for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns)


def _has_64_bits(x: Any) -> bool:
    return dtypes.is_wide(getattr(x.aval, "dtype", None))


def _inlined(closed: Any, *operands: Any) -> list[Any]:
    """Most jitted functions are wide only by a Python number, which then takes its final type."""
    values = arguments(closed, operands)
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive.name == "jit" and _is_wide(eqn):
            with in_scope_of(eqn), eqn.ctx.manager:
                results = _inlined(eqn.params["jaxpr"], *read(values, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        else:
            bind(eqn, values)
    return read(values, closed.jaxpr.outvars)
