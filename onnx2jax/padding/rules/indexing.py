"""Reading and writing by index. A negative index counts from the true end of its axis."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import normalize_axis
from onnx2jax.ops.tensor.indexing import computed_once
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.common import OUTSIDE
from onnx2jax.padding.values import Padded, Sized, replaced, same_shape
from onnx2jax.sizes.expressions import Dim, Size, fixed, require, traced


@rule("Gather")
def gather(call: Call) -> Any:
    x, indices = call["data"], call["indices"]
    axis = normalize_axis(call["axis"], x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, np.ndarray | Sized) and indices.ndim == 0:
        [index], x = call.dims("indices"), call.lifted(x)
        start = index + x.shape[axis] * (index < 0)
        call.expect(start >= 0, OUTSIDE)
        call.expect(start < x.shape[axis], OUTSIDE)
        return Padded.of(x.cut(axis, start, 1).array.squeeze(axis), shape)
    x = call.lifted(x)
    if isinstance(indices, np.ndarray) and _are_checked_on_host(indices, x.shape[axis]):
        return Padded.of(call.run(data=x)[0], shape)
    return Padded.of(call.unchecked().run(data=x, indices=_checked(call, x, [axis]))[0], shape)


def _are_checked_on_host(indices: NDArray, size: Dim) -> bool:
    """Whether they need no check in the program, and mean the same places in the padded axis."""
    if not isinstance(size, Size):
        return True
    if size.data_dependent or not indices.size or indices.min() < 0:
        return False
    return bool(int(indices.max()) < size)


@rule("com.microsoft.GatherBlockQuantized")
def gather_quantized(call: Call) -> Any:
    indices = call.lifted(call["indices"]).masked(0)
    axis = normalize_axis(call["gather_axis"], call["data"].ndim)
    [y] = call.run(indices=indices)
    return Padded.of(y, (*y.shape[:axis], *indices.shape, *y.shape[axis + indices.ndim :]))


@rule("GatherElements")
def gather_elements(call: Call) -> Any:
    x, indices = _by_elements(call)
    return Padded.of(call.unchecked().run(data=x, indices=indices)[0], indices.shape)


@rule("Scatter", "ScatterElements")
def scatter_elements(call: Call) -> Any:
    same_shape(call["updates"].shape, call["indices"].shape)
    x, indices = _by_elements(call)
    return Padded.of(
        call.unchecked().run(data=x, indices=indices, updates=call["updates"])[0], x.shape
    )


def _by_elements(call: Call) -> tuple[Padded, Padded]:
    x, indices = call.lifted(call["data"]), call.lifted(call["indices"])
    axis = normalize_axis(call["axis"], x.ndim)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        require(other == axis or count <= size)
    room = map(max, x.data.shape, replaced(indices.data.shape, axis, 0))
    x = x.with_room([*room])
    return x, _checked(call, x, [axis])


@rule("GatherND")
def gather_nd(call: Call) -> Any:
    batch, depth = call["batch_dims"], fixed(call["indices"].shape[-1])
    require(batch < call["indices"].ndim)
    same_shape(call["data"].shape[:batch], call["indices"].shape[:batch])
    x = call.lifted(call["data"])
    indices = _checked(call, x, range(batch, batch + depth), by_last_axis=True)
    [y] = call.unchecked().run(data=x, indices=indices)
    return Padded.of(y, (*indices.shape[:-1], *x.shape[batch + depth :]))


@rule("ScatterND")
def scatter_nd(call: Call) -> Any:
    leading, depth = call["indices"].shape[:-1], fixed(call["indices"].shape[-1])
    require(depth > 0)
    same_shape(call["updates"].shape, (*leading, *call["data"].shape[depth:]))
    x = call.lifted(call["data"])
    indices = _checked(call, x, range(depth), by_last_axis=True)
    return Padded.of(
        call.unchecked().run(data=x, indices=indices, updates=call["updates"])[0], x.shape
    )


def _checked(call: Call, x: Padded, axes: Sequence[int], *, by_last_axis: bool = False) -> Padded:
    """The indices into these axes, none negative. Padding and wrong ones lie past the data."""
    indices = call.lifted(call["indices"])
    indices = Padded(indices.array, indices.shape)
    places = computed_once(call.ctx, indices.array)

    def per_axis(sizes: Sequence[Dim]) -> Any:
        stacked = jnp.array([traced(sizes[axis]) for axis in axes], places.dtype)
        return stacked if by_last_axis else stacked[0]

    sizes, inside = per_axis(x.shape), indices.inside()
    places = jnp.where(places < 0, places + sizes, places)
    sound = (places >= 0) & (places < sizes)
    call.context.refuse(~sound if inside is None else ~sound & inside, OUTSIDE)
    kept = sound if inside is None else sound & inside
    return indices.with_stored(jnp.where(kept, places, per_axis(x.data.shape)))
