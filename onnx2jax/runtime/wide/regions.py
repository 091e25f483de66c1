"""Cutting a trace into regions that hold 64-bit values, and ordinary equations between them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from onnx2jax import dtypes
from onnx2jax.kernels import checks
from onnx2jax.runtime.jaxprs import cse_and_dce
from onnx2jax.runtime.wide.scope import in_64_bits


def with_64_bits(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as it is with the x64 flag on. Its 32-bit equations stay in plain view."""
    operands = jax.tree.leaves(args)
    with jax.enable_x64(True):
        nested, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        closed = jax.make_jaxpr(partial(_inlined, nested))(*operands)
    jaxpr, values = cse_and_dce(closed.jaxpr), _arguments(closed, operands)
    reads = Counter([*_reads(jaxpr.eqns), *_variables(jaxpr.outvars)])
    for part in _parts(jaxpr.eqns):
        if not isinstance(part, list):
            _bind(part, values)
            continue
        defined = dict.fromkeys(x for eqn in part for x in eqn.outvars)
        own = Counter(_reads(part))
        inputs = [x for x in own if x not in defined]
        outputs = [x for x in defined if reads[x] > own[x]]
        results = in_64_bits(partial(_region, part, inputs, outputs), *_read(values, inputs))
        values.update(zip(outputs, results, strict=True))
        for y in results:
            checks.show_nans(y)
    return jax.tree.unflatten(jax.tree.structure(shapes), _read(values, jaxpr.outvars))


def _parts(eqns: Sequence[Any]) -> Iterator[Any]:
    """Ordinary equations, and regions as lists of equations, in an order in which they can run.

    A region stays open while a wide value of its own has yet to be read. An ordinary equation that
    depends on it waits until then, and joins it only if it lies between two of its equations.
    """
    last_reads = {x: at for at, eqn in enumerate(eqns) for x in _reads([eqn])}
    waiting: list[Any] = []
    defined, end = set[Any](), 0
    for at, eqn in enumerate(eqns):
        if not _is_wide(eqn) and defined.isdisjoint(_reads([eqn])):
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
            needed.update(_reads([eqn]))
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
    values = _arguments(closed, operands)
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive.name == "jit" and _is_wide(eqn):
            with _in_place_of(eqn), eqn.ctx.manager:
                results = _inlined(eqn.params["jaxpr"], *_read(values, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        else:
            _bind(eqn, values)
    return _read(values, closed.jaxpr.outvars)


def _region(
    eqns: Sequence[Any], inputs: list[Any], outputs: list[Any], *operands: Any
) -> list[Any]:
    values = dict(zip(inputs, operands, strict=True))
    for eqn in eqns:
        _bind(eqn, values)
    return _read(values, outputs)


def _bind(eqn: Any, values: dict[Any, Any]) -> None:
    primitive = eqn.primitive
    with _in_place_of(eqn), eqn.ctx.manager:
        y = primitive.bind(*_read(values, eqn.invars), **primitive.get_bind_params(eqn.params))
    values.update(zip(eqn.outvars, y if primitive.multiple_results else [y], strict=True))


def _in_place_of(eqn: Any) -> AbstractContextManager[Any]:
    """Profiles and errors name an equation's node by its scope."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    scope: AbstractContextManager[Any]
    scope = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    return scope


def _arguments(closed: Any, operands: Sequence[Any]) -> dict[Any, Any]:
    variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(variables, [*closed.consts, *operands], strict=True))


def _read(values: dict[Any, Any], atoms: Iterable[Any]) -> list[Any]:
    return [x.val if isinstance(x, Literal) else values[x] for x in atoms]


def _reads(eqns: Iterable[Any]) -> Iterator[Any]:
    return _variables(x for eqn in eqns for x in eqn.invars)


def _variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (x for x in atoms if not isinstance(x, Literal))
