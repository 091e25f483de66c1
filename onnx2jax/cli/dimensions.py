"""Sizes for the dynamic axes of the inputs that the user has not given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.feeds import suggestion


class Dimensions(NamedTuple):
    #: By symbol, or by INPUT:AXIS for an axis that has none or was named so.
    sizes: dict[str, int]
    #: Those that neither --dim nor a given input decides.
    assumed: list[str]

    def shape(self, spec: ValueSpec) -> tuple[int, ...]:
        shape: list[Any] = list(spec.shape or ())
        for axis in _dynamic_axes([spec]):
            shape[axis.position] = self.sizes[axis.place if axis.place in self.sizes else axis.name]
        return tuple(shape)

    def assumptions(self) -> str:
        return ", ".join(f"{name}={self.sizes[name]}" for name in self.assumed)


class _Axis(NamedTuple):
    spec: ValueSpec
    position: int
    place: str
    name: str


def choose_dimensions(
    specs: Sequence[ValueSpec], given: Mapping[str, Any], chosen: Mapping[str, int]
) -> Dimensions:
    axes = list(_dynamic_axes(specs))
    names = list(dict.fromkeys(axis.name for axis in axes))
    if unknown := [x for x in chosen if x not in names and all(x != a.place for a in axes)]:
        others = f"The dynamic dimensions are {names}." if names else "The model has none."
        raise InputError(
            f"unknown dimension {unknown[0]!r}.{suggestion(unknown[0], names)} {others}"
        )
    sizes, assumed = dict(chosen), []
    for axis in axes:
        if axis.spec.name in given and hasattr(given[axis.spec.name], "shape"):
            size = given[axis.spec.name].shape[axis.position]
            if (asked := chosen.get(axis.place, chosen.get(axis.name, size))) != size:
                raise InputError(
                    f"--dim sets {axis.name!r} to {asked}, but in input {axis.spec.name!r} it is "
                    f"{size}."
                )
            sizes.setdefault(axis.name, size)
    for axis in axes:
        if axis.place in chosen:
            sizes.setdefault(axis.name, chosen[axis.place])
    for axis in axes:
        if axis.spec.name not in given and axis.name not in sizes:
            sizes[axis.name] = _default_size(axis)
            assumed.append(axis.name)
    return Dimensions(sizes, assumed)


def _dynamic_axes(specs: Sequence[ValueSpec]) -> Iterator[_Axis]:
    for spec in specs:
        for position, size in enumerate(spec.shape or ()):
            if not isinstance(size, int):
                place = f"{spec.name}:{position}"
                yield _Axis(spec, position, place, size or place)


def _default_size(axis: _Axis) -> int:
    """One example, long enough to survive a convolutional network's strides."""
    shape = axis.spec.shape or ()
    if axis.spec.name.startswith("past") and axis.position == len(shape) - 2 > 0:
        return 0  # a decoder's first step, where its mask is as long as its tokens
    if axis.position == 0 or "batch" in axis.name.lower():
        return 1
    is_image = len(shape) == 4 and 3 in (shape[1], shape[3]) and "past" not in axis.spec.name
    return 224 if is_image else 32
