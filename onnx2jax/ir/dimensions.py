"""How a user names the dynamic axes of a model's inputs: by the file's name, or as "input:axis"."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from onnx2jax.errors import InputError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.ir.signature import ValueSpec

T = TypeVar("T")


class Axis(NamedTuple):
    """A dynamic axis of an input. Any axis is dynamic if the input's rank is unknown."""

    spec: ValueSpec
    position: int

    @property
    def place(self) -> str:
        return f"{self.spec.name}:{self.position}"

    @property
    def names(self) -> tuple[str, ...]:
        """The file's name for it, if there is one, and then its place."""
        symbol = self.spec.shape and self.spec.shape[self.position]
        return (str(symbol), self.place) if symbol else (self.place,)

    @property
    def dimension(self) -> str:
        """The name that it shares with the axes of the same size."""
        return self.names[0]

    def lookup(self, by_name: Mapping[str, T]) -> T | None:
        """What the user has chosen for it. Its place counts before the file's name."""
        return by_name.get(self.place, by_name.get(self.dimension))


def dynamic_axes(*specs: ValueSpec) -> list[Axis]:
    return [
        Axis(spec, position)
        for spec in specs
        for position, size in enumerate(spec.shape or ())
        if not isinstance(size, int)
    ]


def names_of(spec: ValueSpec, position: int) -> tuple[str, ...]:
    """Those of any axis. A fixed one has none."""
    is_fixed = spec.shape and isinstance(spec.shape[position], int)
    return () if is_fixed else Axis(spec, position).names


def check_names(specs: Iterable[ValueSpec], option: str, names: Iterable[str]) -> None:
    """Refuse a name in the user's `option` that no axis has."""
    axes = dynamic_axes(*specs)
    for name in names:
        if not any(name in axis.names for axis in axes):
            known = list(dict.fromkeys(axis.dimension for axis in axes))
            others = f"The dynamic dimensions are {known}." if known else "The model has none."
            raise InputError(
                f"{option} names the unknown dimension {name!r}.{suggestion(name, known)} {others}"
            )
