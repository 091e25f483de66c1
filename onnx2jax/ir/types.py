"""What is known of a value before any call."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

from onnx2jax.dtypes import DType
from onnx2jax.ir.signature import ValueSpec

#: None for an unknown rank. Within it, None for a size that is unknown or differs between calls.
Shape: TypeAlias = tuple[int | None, ...] | None


@dataclass(frozen=True)
class Type:
    """A tensor's dtype and shape. Both are unknown for a sequence, a map or an optional."""

    dtype: DType | None = None
    shape: Shape = None

    @staticmethod
    def declared(spec: ValueSpec) -> "Type":
        if spec.kind != "tensor" or spec.optional:
            return UNKNOWN
        sizes = (size if isinstance(size, int) else None for size in spec.shape or ())
        return Type(spec.dtype, None if spec.shape is None else tuple(sizes))

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def is_last(self, axis: int) -> bool:
        """Whether this axis is known to be the last."""
        return axis == -1 or axis + 1 == self.rank

    def without_sizes(self) -> "Type":
        return Type(self.dtype, self.shape and (None,) * len(self.shape))

    def either(self, other: "Type") -> "Type":
        """What holds for a value that may have either type."""
        dtype = self.dtype if other.dtype is not None and other.dtype == self.dtype else None
        if self.shape is None or other.shape is None or self.rank != other.rank:
            return Type(dtype)
        pairs = zip(self.shape, other.shape, strict=True)
        return Type(dtype, tuple(a if a == b else None for a, b in pairs))

    def __str__(self) -> str:
        return str(ValueSpec("", self.dtype, self.shape))


UNKNOWN = Type()


def broadcast(*shapes: Shape) -> Shape:
    known = [shape[::-1] for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    columns = [set(sizes) - {1} for sizes in zip_longest(*known, fillvalue=1)]
    return tuple(next(iter(sizes - {None}), None) if sizes else 1 for sizes in columns[::-1])
