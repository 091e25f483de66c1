"""The two kinds of value that padding adds: a padded tensor, and a small tensor of sizes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import DType, NDArray
from onnx2jax.lowering import ChannelsLast, normalize_axis
from onnx2jax.lowering.values import Layout, to_jax
from onnx2jax.sizes.expressions import (
    LONGEST,
    Dim,
    Size,
    TooLarge,
    capacity,
    fixed,
    hint,
    is_data_dependent,
    is_proved,
    larger,
    require,
    same,
    simplified,
    traced,
)
from onnx2jax.sizes.formulas import listed

Shape = tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class Padded:
    """A tensor of this true `shape`, in the first places of each axis of `data`."""

    data: jax.Array | ChannelsLast
    shape: Shape

    def __post_init__(self) -> None:
        if any(isinstance(most, int) and most >= LONGEST for most in self.data.shape):
            raise TooLarge(f"has an axis of {LONGEST:,} or more when it is padded", self.shape)

    @staticmethod
    def of(data: jax.Array | ChannelsLast, shape: Iterable[Dim]) -> "Padded":
        """`data` is cut or extended to the capacity that the shape's sizes get."""
        sizes = tuple(map(simplified, shape))
        return Padded(data, sizes).resized(tuple(map(capacity, sizes)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def layout(self) -> Layout:
        return Layout(self.ndim, isinstance(self.data, ChannelsLast))

    @property
    def stored(self) -> jax.Array:
        return self.data.stored if isinstance(self.data, ChannelsLast) else self.data

    @property
    def array(self) -> jax.Array:
        """The data in ONNX layout."""
        return self.data.restored() if isinstance(self.data, ChannelsLast) else self.data

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if isinstance(size, Size)]

    def with_stored(self, stored: jax.Array) -> "Padded":
        return Padded(ChannelsLast(stored) if self.layout.channels_last else stored, self.shape)

    def with_channels_last(self) -> "Padded":
        """From (N, C, ...) to (N, ..., C)."""
        data = self.stored if self.layout.channels_last else jnp.moveaxis(self.stored, 1, -1)
        return Padded(data, (self.shape[0], *self.shape[2:], self.shape[1]))

    def resized(self, capacities: Sequence[int]) -> "Padded":
        """The same tensor, in data of this shape."""
        if self.data.shape == tuple(capacities):
            return self
        config = [(0, 0, 0)] * self.ndim
        for axis, (old, new) in enumerate(zip(self.data.shape, capacities, strict=True)):
            config[self.layout.axis(axis)] = (0, new - old, 0)
        return self.with_stored(lax.pad(self.stored, np.zeros((), self.dtype), config))

    def along(self, axis: int, size: Dim, change: Callable[[jax.Array, int], Any]) -> "Padded":
        """The result of `change(stored, its axis)`, which gives that axis a new true size."""
        changed = self.with_stored(change(self.stored, self.layout.axis(axis)))
        return Padded.of(changed.data, replaced(self.shape, axis, size))

    def inside(self, axes: Iterable[int] | None = None) -> jax.Array | None:
        """Which elements of `stored` are true ones along these axes. None if all are."""
        masks = []
        for axis in {*self.padded_axes}.intersection(self.padded_axes if axes is None else axes):
            shape = replaced((1,) * self.ndim, self.layout.axis(axis), self.data.shape[axis])
            places = lax.broadcasted_iota(np.int32, shape, self.layout.axis(axis))
            masks.append(lax.lt(places, traced(self.shape[axis])))
        return reduce(lax.bitwise_and, masks) if masks else None

    def masked(self, fill: Any, axes: Iterable[int] | None = None) -> "Padded":
        """The same tensor, with `fill` as its padding along these axes, or along all."""
        if (inside := self.inside(axes)) is None:
            return self
        shape = self.stored.shape
        inside = lax.broadcast_in_dim(inside, shape, range(self.ndim))
        return self.with_stored(lax.select(inside, self.stored, lax.full(shape, fill, self.dtype)))

    def taken(self, axis: int, size: Dim, index: Callable[[jax.Array], jax.Array]) -> "Padded":
        """A tensor whose position `i` on the axis is this one's `index(i)`."""
        if self.data.shape[axis] == 0:
            return Padded.of(self.data, replaced(self.shape, axis, size))
        places = index(lax.iota(np.int32, capacity(size)))
        return self.along(axis, size, lambda x, at: jnp.take(x, places, at, mode="clip"))

    def cut(self, axis: int, start: Dim, size: Dim, step: int = 1) -> "Padded":
        """`size` positions from `start` on. Any that lie outside the axis hold anything."""
        start, most = simplified(start), self.data.shape[axis]
        if not isinstance(start, Size) and start >= 0 and step > 0:
            stop = min(start + capacity(size) * step, most)
            span = min(start, most), stop, min(step, most + 1)
            return self.along(axis, size, lambda x, at: lax.slice_in_dim(x, *span, at))
        return self.taken(axis, size, lambda places: traced(start) + places * step)


@dataclass(frozen=True, eq=False)
class SizeTensor:
    """A small tensor of a fixed shape, such as Shape gives. Its items are numbers and sizes."""

    items: NDArray
    dtype: DType

    @staticmethod
    def of(items: Sequence[Dim], shape: Sequence[int], dtype: Any) -> "SizeTensor | NDArray":
        """A NumPy array if no item varies."""
        items = [*map(simplified, items)]
        if not any(isinstance(item, Size) for item in items):
            return np.array(items, dtype).reshape(shape)
        return SizeTensor(np.fromiter(items, object, len(items)).reshape(shape), np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.items.shape)

    @property
    def ndim(self) -> int:
        return self.items.ndim

    @property
    def array(self) -> jax.Array:
        items, dtype = list(self.items.flat), dtypes.canonical(self.dtype)
        if not any(map(is_data_dependent, items)):
            env = next(varying_sizes(self)).env
            return env.table(listed, items, (len(items),), dtype).reshape(self.shape)
        parts = [
            x.env.value(x).astype(dtype) if isinstance(x, Size) else to_jax(np.array(x, self.dtype))
            for x in items
        ]
        return jnp.stack(parts).reshape(self.shape)


def vector(items: Sequence[Dim]) -> SizeTensor | NDArray:
    return SizeTensor.of(items, [len(items)], np.int64)


def varying_sizes(value: Any) -> Iterator[Size]:
    if isinstance(value, list):
        for item in value:
            yield from varying_sizes(item)
    elif isinstance(value, Padded | SizeTensor):
        sizes = value.shape if isinstance(value, Padded) else value.items.flat
        yield from (size for size in sizes if isinstance(size, Size))


def is_varying(value: Any) -> bool:
    if type(value) is list:
        return any(map(is_varying, value))
    return isinstance(value, Padded | SizeTensor)


def replaced(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(size for size in sizes if isinstance(size, Size) or size != 1)


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> Shape:
    return tuple(same(*pair) for pair in zip(a, b, strict=True))


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if a is b:
        return a
    a, b = simplified(a), simplified(b)
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Size):
            if hint(one) == 1 and hint(other) != 1:
                same(one, 1)
                return other
        elif one == 1:
            return other
    return same(a, b)


def broadcast(*shapes: Sequence[Dim], by: Callable[[Dim, Dim], Dim] = _broadcast_size) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(reduce(by, column) for column in columns)


def broadcasts_to(shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    same_shape(target, broadcast(target, shape))


def masked(x: Any, fill: Any, axes: Iterable[int] | None = None) -> Any:
    """`Padded.masked` for any value. Axes may count from the end."""
    if not isinstance(x, Padded):
        return x
    return x.masked(fill, None if axes is None else [axis % x.ndim for axis in axes])


def data_of(x: Any) -> Any:
    """Any value, as a lowering takes it."""
    return x.data if isinstance(x, Padded) else x


def with_sizes(outputs: Iterable[Any], shape: Sequence[Dim]) -> tuple[Any, ...]:
    """Outputs whose leading axes vary as those of `shape` do. The others are as they come."""

    def padded(y: Any) -> Padded:
        pairs = zip(y.shape, [*shape, *[0] * y.ndim], strict=False)
        return Padded.of(y, (size if isinstance(size, Size) else own for own, size in pairs))

    return tuple(y if y is None or isinstance(y, np.ndarray) else padded(y) for y in outputs)


def fixed_along(x: Any, axes: Iterable[int]) -> Any:
    """`x`, for a node that has no rule if one of these axes varies."""
    if not isinstance(x, Padded):
        return x
    chosen = {normalize_axis(axis, x.ndim) for axis in axes}
    return Padded.of(x.data, (fixed(n) if a in chosen else n for a, n in enumerate(x.shape)))


def require_to_read(condition: Dim, *result: Dim) -> None:
    """What a node needs of its input, unless one of these sizes of its result is zero."""
    require(larger(condition, product(result) == 0) if is_proved(condition) else condition)
