"""Turning the many slices of one array, as an unrolled loop takes them, into one split.

The gradient of each slice is as large as the whole array, and each compiles a kernel of its own.
"""

import itertools
from collections import defaultdict
from typing import Any

import jax
from jax.extend.core import Literal

from onnx2jax.kernels import concat_split

Span = tuple[int, int]


def with_splits(jaxpr: Any) -> Any:
    """For a jaxpr without repeated equations."""
    groups = defaultdict[tuple[Any, int], dict[Span, Any]](dict)
    for eqn in jaxpr.eqns:
        if found := _cut_along_one_axis(eqn):
            axis, span = found
            groups[eqn.invars[0], axis].setdefault(span, eqn)
    replacements: dict[int, list[Any]] = {}
    for (x, axis), slices in groups.items():
        if len(slices) > concat_split.FEW and (eqns := _split(x, axis, slices)):
            first, *others = map(id, slices.values())
            replacements |= {first: eqns, **{other: [] for other in others}}
    if not replacements:
        return jaxpr
    return jaxpr.replace(eqns=[y for x in jaxpr.eqns for y in replacements.get(id(x), [x])])


def _cut_along_one_axis(eqn: Any) -> tuple[int, Span] | None:
    if eqn.primitive is not jax.lax.slice_p or isinstance(eqn.invars[0], Literal):
        return None
    shape, params = eqn.invars[0].aval.shape, eqn.params
    spans = [*zip(params["start_indices"], params["limit_indices"], strict=True)]
    if any(map(jax.export.is_symbolic_dim, itertools.chain(shape, *spans))):
        return None
    cuts = [(axis, span) for axis, span in enumerate(spans) if span != (0, shape[axis])]
    is_dense = all(stride == 1 for stride in params["strides"] or ())
    return cuts[0] if len(cuts) == 1 and is_dense else None


def _split(x: Any, axis: int, slices: dict[Span, Any]) -> list[Any] | None:
    """Equations that give the same. None if the slices overlap, or leave most of the array out."""
    size = x.aval.shape[axis]
    spans = [*itertools.pairwise(sorted({0, size}.union(*slices)))]
    lengths = [stop - start for start, stop in spans]
    if not slices.keys() <= {*spans} or 2 * sum(stop - start for start, stop in slices) < size:
        return None
    like = jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type)
    traced = jax.make_jaxpr(lambda x: concat_split.split(x, lengths, axis))(like).jaxpr
    results = dict(zip(spans, traced.outvars, strict=True))
    names = {traced.invars[0]: x} | {results[span]: y.outvars[0] for span, y in slices.items()}
    origin = next(iter(slices.values())).source_info
    return [
        eqn.replace(
            invars=[names.get(y, y) for y in eqn.invars],
            outvars=[names.get(y, y) for y in eqn.outvars],
            source_info=origin,
        )
        for eqn in traced.eqns
    ]
