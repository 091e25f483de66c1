"""Giving the same elements another shape. Where padding comes between them, they must move."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.values import Padded, Shape, product
from onnx2jax.sizes.expressions import (
    Dim,
    Size,
    agree,
    capacity,
    check_int32,
    chosen,
    hint,
    is_data_dependent,
    is_proved,
    require,
    same,
    simplified,
    traced,
)


@rule("Reshape")
def reshape(call: Call) -> Any:
    x, target = call.lifted(call["data"]), call.dims("shape")
    written = target
    if not call["allowzero"]:
        target = [_unless_zero(size, x.shape[axis : axis + 1]) for axis, size in enumerate(target)]
    open_axes = [
        axis for axis, size in enumerate(target) if not is_data_dependent(size) and size < 0
    ]
    if open_axes:
        [axis] = open_axes
        if_filled = [n if is_proved(n) else m for n, m in zip(written, target, strict=True)]
        require(target.pop(axis) == -1)
        del if_filled[axis]
        rest = _rest_by_counts(x.shape, target, if_filled)
        target.insert(axis, _rest(x.shape, target) if rest is None else rest)
    return reshaped(x, target)


def _unless_zero(size: Dim, own: Shape) -> Dim:
    """In ONNX a 0 copies the input's size on that axis."""
    if own and agree(size, own[0]):
        return size
    if is_data_dependent(size):
        return size + own[0] * (size == 0) if own else size
    return own[0] if size == 0 else size


def _rest_by_counts(shape: Shape, given: Sequence[Dim], if_filled: Sequence[Dim]) -> Dim | None:
    """Like `_rest`, with a tight bound, if the input is empty whenever a count stands for a copy.

    `if_filled` is what `given` comes to unless a count is 0.
    """
    if not is_proved(*if_filled) or all(map(agree, given, if_filled)):
        return None
    total, divisor = product(shape), product(if_filled)
    if not agree(total // divisor * divisor, total):
        return None
    require(product(given) != 0)
    return chosen(divisor == 0, 0, total // divisor)


def _rest(shape: Shape, given: Sequence[Dim]) -> Dim:
    """The size that -1 stands for."""
    if not is_data_dependent(total := product(given)):
        require(total != 0)
    left, divisors = list(shape), []
    for size in given:
        twin = next((i for i, other in enumerate(left) if other is size), None)
        if twin is None:
            divisors.append(size)
        else:
            del left[twin]
    require(product(divisors) != 0)
    return product(left) // product(divisors)


@rule("Flatten")
def flatten(call: Call) -> Any:
    x, axis = call.lifted(call["data"]), call["axis"]
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@rule("Squeeze")
def squeeze(call: Call) -> Any:
    x = call.lifted(call["data"])
    axes = call.axes("axes", x.ndim)
    axes = axes or [axis for axis, size in enumerate(x.shape) if hint(size) == 1 or size == 1]
    x = Padded.of(x.data, (same(n, 1) if a in axes else n for a, n in enumerate(x.shape)))
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return Padded.of(call.op("Squeeze", x.data, np.array(axes)) if axes else x.data, shape)


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Any:
    x = call.lifted(call["data"])
    [y] = call.run(data=x)
    axes, sizes = call.axes("axes", y.ndim), iter(x.shape)
    return Padded.of(y, [1 if axis in axes else next(sizes) for axis in range(y.ndim)])


@rule("Transpose")
def transpose(call: Call) -> Any:
    x = call.lifted(call["data"])
    order = reversed(range(x.ndim)) if call["perm"] is None else call["perm"]
    return Padded.of(call.run(data=x)[0], [x.shape[axis] for axis in order])


def reshaped(x: Padded, target: Sequence[Dim]) -> Padded:
    room = [*map(capacity, target)]
    same(product(x.shape), product(target))
    if len(target) == x.ndim and all(map(agree, x.shape, target)):
        return Padded.of(x.data, target)
    if 0 in room or 0 in x.data.shape:
        return Padded.of(jnp.zeros(room, x.dtype), target)
    x = Padded.of(x.data, x.shape)
    target = [*map(simplified, target)]
    groups = list(_groups(x.shape, target))
    flat = x.array.reshape([_room(old) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        if _is_dense(old) and _is_dense(new):
            flat = Padded(flat, flat.shape).along(axis, _room(new), lambda y, at: y).array
        else:
            flat = jnp.take(flat, _places(old, new), axis, mode="clip")
    return Padded.of(flat.reshape([*map(capacity, target)]), target)


def _groups(old: Sequence[Dim], new: Sequence[Dim]) -> Iterator[tuple[Shape, Shape]]:
    """Runs of axes, as short as can be, that hold the same elements in both shapes."""
    old, new = ([n for n in shape if isinstance(n, Size) or n != 1] for shape in (old, new))
    while old or new:
        cuts = ((i, j) for i in range(1, len(old)) for j in range(1, len(new)))
        even = (
            (i, j)
            for i, j in cuts
            if agree(product(old[:i]), product(new[:j]))
            and agree(product(old[i:]), product(new[j:]))
        )
        i, j = next(even, (len(old), len(new)))
        yield tuple(old[:i]), tuple(new[:j])
        old, new = old[i:], new[j:]


def _room(shape: Shape) -> int:
    return int(np.prod([*map(capacity, shape)]))


def _is_dense(shape: Shape) -> bool:
    """Whether the true elements come first, once the axes are flattened."""
    return not any(isinstance(size, Size) for size in shape[1:])


def _places(old: Shape, new: Shape) -> jax.Array:
    """For each place in the flattened `new`, the one in the flattened `old` that it reads."""
    check_int32(max(_room(old), _room(new)), [*old, *new])
    room, position = [*map(capacity, new)], jnp.int32(0)
    for axis, size in enumerate(new):
        position = position * traced(size) + lax.broadcasted_iota(np.int32, room, axis)
    places, stride = jnp.int32(0), 1
    for size in reversed(old[1:]):
        divisor = jnp.maximum(traced(size), 1).astype(np.int32)
        places, position = places + lax.rem(position, divisor) * stride, lax.div(position, divisor)
        stride *= capacity(size)
    return lax.optimization_barrier((places + position * stride).reshape(-1))  # type: ignore[no-any-return]
