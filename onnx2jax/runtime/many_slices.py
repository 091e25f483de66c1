"""Turning the many slices of one array, as an unrolled loop takes them, into one split.

The gradient of each slice is as large as the whole array, and each compiles a kernel of its own.
"""

import itertools
from collections import defaultdict
from typing import Any

import jax
from jax.extend.core import Literal

from onnx2jax.kernels import pieces

Span = tuple[int, int]


def with_splits(jaxpr: Any) -> Any:
    """For a jaxpr without repeated steps."""
    groups = defaultdict[tuple[Any, int], dict[Span, Any]](dict)
    for step in jaxpr.eqns:
        if found := _cut_along_one_axis(step):
            axis, span = found
            groups[step.invars[0], axis].setdefault(span, step)
    replacements: dict[int, list[Any]] = {}
    for (x, axis), slices in groups.items():
        if len(slices) > pieces.FEW and (steps := _split(x, axis, slices)):
            first, *others = map(id, slices.values())
            replacements |= {first: steps, **{other: [] for other in others}}
    if not replacements:
        return jaxpr
    return jaxpr.replace(eqns=[y for x in jaxpr.eqns for y in replacements.get(id(x), [x])])


def _cut_along_one_axis(step: Any) -> tuple[int, Span] | None:
    if step.primitive is not jax.lax.slice_p or isinstance(step.invars[0], Literal):
        return None
    shape, params = step.invars[0].aval.shape, step.params
    spans = [*zip(params["start_indices"], params["limit_indices"], strict=True)]
    if any(map(jax.export.is_symbolic_dim, itertools.chain(shape, *spans))):
        return None
    cuts = [(axis, span) for axis, span in enumerate(spans) if span != (0, shape[axis])]
    is_dense = all(stride == 1 for stride in params["strides"] or ())
    return cuts[0] if len(cuts) == 1 and is_dense else None


def _split(x: Any, axis: int, slices: dict[Span, Any]) -> list[Any] | None:
    """The steps that give the same. None if the slices overlap, or leave most of the array out."""
    size = x.aval.shape[axis]
    spans = [*itertools.pairwise(sorted({0, size}.union(*slices)))]
    lengths = [stop - start for start, stop in spans]
    if not slices.keys() <= {*spans} or 2 * sum(stop - start for start, stop in slices) < size:
        return None
    like = jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type)
    traced = jax.make_jaxpr(lambda x: pieces.split(x, lengths, axis))(like).jaxpr
    results = dict(zip(spans, traced.outvars, strict=True))
    names = {traced.invars[0]: x} | {results[span]: y.outvars[0] for span, y in slices.items()}
    origin = next(iter(slices.values())).source_info
    return [
        step.replace(
            invars=[names.get(y, y) for y in step.invars],
            outvars=[names.get(y, y) for y in step.outvars],
            source_info=origin,
        )
        for step in traced.eqns
    ]
