"""The dimensions that a user names in `buckets` and in the ranges of a warm-up."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.ir import Module, ValueSpec
from onnx2jax.ir.feeds import suggestion
from onnx2jax.runtime.buckets import ladders


def names_of(spec: ValueSpec, axis: int) -> tuple[str, ...]:
    """The file's name for an axis, if it has one, and "input:axis". A fixed axis has none."""
    size = spec.shape[axis] if spec.shape else None
    return () if isinstance(size, int) else (*filter(None, [size]), f"{spec.name}:{axis}")


def check_names(module: Module, option: str, given: Iterable[str]) -> None:
    specs = (spec for spec in module.signature.specs.values() if spec.kind == "tensor")
    axes = [names_of(spec, axis) for spec in specs for axis in range(len(spec.shape or ()))]
    for name in given:
        if not any(name in names for names in axes):
            shown = sorted({names[0] for names in axes if names})
            raise InputError(
                f"{option} names the unknown dimension {name!r}.{suggestion(name, shown)} "
                f"The model's dimensions are {shown}."
            )


def warmup_shapes(
    module: Module, feeds: Mapping[str, Any], ranges: Mapping[str, Iterable[int]]
) -> Iterator[dict[str, Any]]:
    """The feeds, with the largest size of each range in each of its buckets."""
    if not isinstance(ranges, Mapping):
        raise InputError(f"ranges must be a dict from dimensions, but it is {ranges!r}.")
    if ranges and module.options.shapes == "exact":
        raise InputError('ranges need padded programs, but the model has shapes="exact".')
    check_names(module, "ranges", ranges)
    for sizes in itertools.product(*(_largest(module, name, ranges[name]) for name in ranges)):
        chosen = dict(zip(ranges, sizes, strict=True))
        yield {name: _resized(module.signature.specs[name], x, chosen) for name, x in feeds.items()}


def _largest(module: Module, name: str, given: Iterable[int]) -> list[int]:
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(
            f"the range of {name!r} must hold sizes, as range(8, 257) does, but it is {given!r}."
        )
    ladder = ladders.chosen(module.options.buckets.get(name, ()), ladders.coarse)
    return list({ladder(size): size for size in sorted(map(int, sizes))}.values())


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
