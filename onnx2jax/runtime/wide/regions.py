"""Cutting a trace into the regions that hold 64-bit values, and the ordinary steps between them."""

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
    """`function(*args)` as it is with the x64 flag on. Its 32-bit steps stay in plain view."""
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
        made, own = dict.fromkeys(x for step in part for x in step.outvars), Counter(_reads(part))
        taken, given = [x for x in own if x not in made], [x for x in made if reads[x] > own[x]]
        results = in_64_bits(partial(_region, part, taken, given), *_read(values, taken))
        values.update(zip(given, results, strict=True))
        for y in results:
            checks.show_nans(y)
    return jax.tree.unflatten(jax.tree.structure(shapes), _read(values, jaxpr.outvars))


def _parts(steps: Sequence[Any]) -> Iterator[Any]:
    """Ordinary steps, and lists of steps that are regions, in an order in which they can run.

    A region stays open while a wide value of its own has yet to be read. An ordinary step that
    depends on it waits until then, and joins it only if it lies between two of its steps.
    """
    last_reads = {x: at for at, step in enumerate(steps) for x in _reads([step])}
    waiting: list[Any] = []
    made, end = set[Any](), 0
    for at, step in enumerate(steps):
        if not _is_wide(step) and made.isdisjoint(_reads([step])):
            yield step
            continue
        waiting.append(step)
        made.update(step.outvars)
        end = max([end, *(last_reads.get(x, at) for x in step.outvars if _has_64_bits(x))])
        if end <= at:
            yield from _closed(waiting)
            waiting, made = [], set()


def _closed(steps: Sequence[Any]) -> list[Any]:
    region, after, needed = [], [], set[Any]()
    for step in reversed(steps):
        if _is_wide(step) or not needed.isdisjoint(step.outvars):
            region.append(step)
            needed.update(_reads([step]))
        else:
            after.append(step)
    return [region[::-1], *after[::-1]]


def _is_wide(step: Any) -> bool:
    if any(map(_has_64_bits, (*step.invars, *step.outvars))):
        return True
    return any(_is_wide(x) for jaxpr in jaxprs_in_params(step.params) for x in jaxpr.eqns)


def _has_64_bits(x: Any) -> bool:
    return dtypes.is_wide(getattr(x.aval, "dtype", None))


def _inlined(closed: Any, *operands: Any) -> list[Any]:
    """Most jitted functions are wide only by a Python number, which then takes its final type."""
    values = _arguments(closed, operands)
    for step in closed.jaxpr.eqns:
        if step.primitive.name == "jit" and _is_wide(step):
            with _in_place_of(step), step.ctx.manager:
                results = _inlined(step.params["jaxpr"], *_read(values, step.invars))
            values.update(zip(step.outvars, results, strict=True))
        else:
            _bind(step, values)
    return _read(values, closed.jaxpr.outvars)


def _region(steps: Sequence[Any], taken: list[Any], given: list[Any], *operands: Any) -> list[Any]:
    values = dict(zip(taken, operands, strict=True))
    for step in steps:
        _bind(step, values)
    return _read(values, given)


def _bind(step: Any, values: dict[Any, Any]) -> None:
    primitive = step.primitive
    with _in_place_of(step), step.ctx.manager:
        y = primitive.bind(*_read(values, step.invars), **primitive.get_bind_params(step.params))
    values.update(zip(step.outvars, y if primitive.multiple_results else [y], strict=True))


def _in_place_of(step: Any) -> AbstractContextManager[Any]:
    """Profiles and errors name a step's node by its scope."""
    names = source_info_util.current_name_stack() + step.source_info.name_stack
    scope: AbstractContextManager[Any]
    scope = source_info_util.user_context(step.source_info.traceback, name_stack=names)
    return scope


def _arguments(closed: Any, operands: Sequence[Any]) -> dict[Any, Any]:
    variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(variables, [*closed.consts, *operands], strict=True))


def _read(values: dict[Any, Any], atoms: Iterable[Any]) -> list[Any]:
    return [x.val if isinstance(x, Literal) else values[x] for x in atoms]


def _reads(steps: Iterable[Any]) -> Iterator[Any]:
    return _variables(x for step in steps for x in step.invars)


def _variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (x for x in atoms if not isinstance(x, Literal))
