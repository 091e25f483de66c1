"""Operators that make a larger tensor from a smaller description."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.lowering import normalize_axis
from onnx2jax.ops.tensor.creation import range_dtype
from onnx2jax.padding.call import Call, carried, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched_with,
)
from onnx2jax.padding.values import Padded, Sized, broadcast
from onnx2jax.sizes.expressions import (
    Dim,
    Size,
    apply,
    capacity,
    ceiling,
    divide,
    floor,
    larger,
    require,
    simplified,
    traced,
)


@rule("Expand")
def expand(call: Call) -> Any:
    target: Sequence[Dim] = call.dims("shape")
    for size in target:
        require(size >= 0)
    call, target = stretched_with(call, target, "data")
    shape = [*map(simplified, broadcast(call["data"].shape, target))]
    x = call.lifted(call["data"]).array
    return Padded.of(jnp.broadcast_to(x, [*map(capacity, shape)]), shape)


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Any:
    fill = np.zeros((), np.float32) if call["value"] is None else call["value"].reshape(())
    return call.op("Expand", fill, call["shape"])


@rule("Tile")
def tile(call: Call) -> Any:
    x, repeats = call.lifted(call["data"]), call.dims("repeats")
    if call.node.lowering.since < 6:
        [count], [chosen] = call.dims("tiles"), call.axes("axis", x.ndim)
        repeats = [count if axis == chosen else 1 for axis in range(x.ndim)]
    require(len(repeats) == x.ndim)
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        require(count >= 0)
        if isinstance(count, Size) or count != 1:
            x = x.taken(axis, size * count, partial(_wrapped, traced(size)))
    return x


def _wrapped(size: Any, places: jax.Array) -> jax.Array:
    return places % jnp.maximum(size, 1)


@rule("EyeLike")
def eye_like(call: Call) -> Any:
    x = call.lifted(call["x"])
    return carried(call.run(x=x), x.shape)


@rule("OneHot")
def one_hot(call: Call) -> Any:
    x = call.lifted(call["indices"])
    axis = normalize_axis(call["axis"], x.ndim + 1)
    if not isinstance(call["depth"], Sized):
        return carried(call.run(indices=x), (*x.shape[:axis], 0, *x.shape[axis:]))
    [depth] = call.dims("depth")
    if not dtypes.is_integer(call["depth"].dtype):
        depth = floor(depth)
    # A negative index counts from the true depth, and one that is still negative matches nothing.
    room, places = capacity(depth), x.array.astype(dtypes.canonical(np.int64))
    places = jnp.where(places < 0, places + traced(depth), places)
    places = jnp.where(jnp.isnan(x.array), room, places)
    [y] = call.run(indices=jnp.where(places < 0, room, places), depth=np.array(room))
    return Padded.of(y, (*x.shape[:axis], depth, *x.shape[axis:]))


@rule("Range")
def arange(call: Call) -> Any:
    [first], [last], [step] = map(call.dims, ("start", "limit", "delta"))
    require(step != 0)
    dtype = call["start"].dtype
    if dtypes.is_integer(dtype):
        count = -((first - last) // step)
    else:
        count = ceiling(apply(divide, last - first, step))
    count, wide = larger(count, 0), dtypes.canonical(range_dtype(dtype, call["stash_type"]))
    start, delta = (call.lifted(call[name]).array.reshape(()) for name in ("start", "delta"))
    values = jnp.arange(capacity(count), dtype=wide) * delta + start
    return Padded.of(values.astype(dtypes.canonical(dtype)), [count])
