"""Warming up for ranges of sizes: the calls that reach all their buckets."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError, Onnx2JaxError, OperatorError
from onnx2jax.ir import Module, ValueSpec
from onnx2jax.ir.dimensions import check_names, names_of
from onnx2jax.runtime.buckets.bucketing import round_up


def warm_up_ranges(
    module: Module,
    feeds: Mapping[str, Any],
    ranges: Mapping[str, Iterable[int]],
    compile_for: Callable[[dict[str, Any]], None],
) -> None:
    """Compile for the feeds, with the largest size of each range in each of its buckets."""
    if not isinstance(ranges, Mapping):
        raise InputError(f"ranges must be a dict from dimensions, but it is {ranges!r}.")
    if ranges and module.options.shapes == "exact":
        raise InputError('ranges need padded programs, but the model has shapes="exact".')
    check_names(module.signature.specs.values(), "ranges", ranges)
    buckets = {name: _buckets(module, name, ranges[name]) for name in ranges}
    missing = {(name, bucket) for name in buckets for bucket in buckets[name].values()}
    refusals: list[Onnx2JaxError] = []

    def attempt(sizes: Mapping[str, int]) -> None:
        specs = module.signature.specs
        try:
            compile_for({name: _resized(specs[name], x, sizes) for name, x in feeds.items()})
        except (InputError, OperatorError) as error:
            refusals.append(error)
        else:
            missing.difference_update((name, buckets[name][size]) for name, size in sizes.items())

    largest = ({bucket: size for size, bucket in x.items()}.values() for x in buckets.values())
    for sizes in itertools.product(*largest):
        attempt(dict(zip(buckets, sizes, strict=True)))
    if refusals and len(buckets) > 1:
        for together in _in_step(module, feeds, buckets):
            attempt(together)
    if refusals and (missing or not ranges):
        if ranges:
            refusals[0].add_note("Give a range to each dimension that varies along with these.")
        raise refusals[0]


def _buckets(module: Module, name: str, given: Iterable[int]) -> dict[int, int]:
    """That of each size, in rising order."""
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(
            f"the range of {name!r} must hold sizes, as range(8, 257) does, but it is {given!r}."
        )
    chosen = module.options.buckets.get(name, ())
    return {size: round_up(size, chosen) for size in sorted(map(int, sizes))}


def _in_step(
    module: Module, feeds: Mapping[str, Any], buckets: Mapping[str, Mapping[int, int]]
) -> Iterable[dict[str, int]]:
    """Sizes that differ from each other as those of the feeds do, for each set of buckets."""
    given = {
        name: size
        for key, x in feeds.items()
        for axis, size in enumerate(getattr(x, "shape", ()))
        for name in names_of(module.signature.specs[key], axis)
    }
    first, found = next(iter(buckets)), {}
    for size in buckets[first] if given.keys() >= buckets.keys() else ():
        sizes = {name: given[name] + size - given[first] for name in buckets}
        if all(sizes[name] in buckets[name] for name in buckets):
            found[tuple(buckets[name][sizes[name]] for name in buckets)] = sizes
    return found.values()


def _resized(spec: ValueSpec, x: Any, sizes: Mapping[str, int]) -> Any:
    if not sizes or not hasattr(x, "shape"):
        return x
    shape = tuple(
        next((sizes[name] for name in names_of(spec, axis) if name in sizes), size)
        for axis, size in enumerate(x.shape)
    )
    if shape == x.shape:
        return x
    placed = getattr(x, "committed", isinstance(x, jax.ShapeDtypeStruct))
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding if placed else None)
