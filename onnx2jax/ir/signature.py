"""What a model takes and gives, and the binding of its symbolic dimensions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.errors import InputError
from onnx2jax.support.text import printable


@dataclass(frozen=True)
class ValueSpec:
    """A model's input or output, as its file declares it.

    `shape` holds an int for a fixed size, a string for a symbolic one and None for an unnamed
    one; it is None itself if the rank is unknown. For a sequence or a map, `dtype` and `shape`
    describe the elements.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False

    def __str__(self) -> str:
        sizes = ("?" if size is None else printable(str(size)) for size in self.shape or ())
        element = "string" if self.dtype == dtypes.STRING else self.dtype or "unknown"
        text = f"{element}[{'...' if self.shape is None else ', '.join(sizes)}]"
        text = text if self.kind == "tensor" else f"{self.kind} of {text}"
        return f"optional {text}" if self.optional else text


def bind_dimensions(specs: Iterable[ValueSpec], feeds: Mapping[str, Any]) -> dict[str, int]:
    """The size of each named dimension. Raises `InputError` if a name gets two sizes."""
    first: dict[str, tuple[int, str, int]] = {}
    for spec in specs:
        if spec.kind != "tensor" or feeds.get(spec.name) is None:
            continue
        for axis, symbol in enumerate(spec.shape or ()):
            if not isinstance(symbol, str):
                continue
            size = feeds[spec.name].shape[axis]
            bound, other, other_axis = first.setdefault(symbol, (size, spec.name, axis))
            if size != bound:
                raise InputError(
                    f"dimension {symbol!r} is {bound} in {other!r} (axis {other_axis}) but {size} "
                    f"in {spec.name!r} (axis {axis}). Give both the same size."
                )
    return {symbol: size for symbol, (size, _, _) in first.items()}
