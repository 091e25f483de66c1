"""Operators that make a larger tensor from a smaller description."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.sizes import Size, apply, capacity, larger, require, traced
from onnx2jax.padding.values import Padded, broadcast, fitted


@rule("Expand")
def expand(call: Call) -> Any:
    x, target = call.lifted(call["data"]), call.dims("shape")
    for size in target:
        require(size >= 0)
    shape = broadcast(x.shape, target)
    return Padded.of(jnp.broadcast_to(fitted(x, shape).array, [*map(capacity, shape)]), shape)


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Any:
    fill = np.zeros((), np.float32) if call["value"] is None else call["value"].reshape(())
    return call.op("Expand", fill, call["shape"])


@rule("Tile")
def tile(call: Call) -> Any:
    x, repeats = call.lifted(call["data"]), call.dims("repeats")
    require(len(repeats) == x.ndim)
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        require(count >= 0)
        if isinstance(count, Size) or count != 1:
            x = x.taken(axis, size * count, partial(_wrapped, traced(size)))
    return x


def _wrapped(size: Any, places: jax.Array) -> jax.Array:
    return places % jnp.maximum(size, 1)


@rule("Range")
def arange(call: Call) -> Any:
    [first], [last], [step] = map(call.dims, ("start", "limit", "delta"))
    require(step != 0)
    dtype = call["start"].dtype
    if dtypes.is_integer(dtype):
        count = -((first - last) // step)
    else:
        count = apply(_ceiling, apply(operator.truediv, last - first, step))
    count, wide = larger(count, 0), dtypes.canonical(dtypes.accumulator(dtype))
    start, delta = (call.lifted(call[name]).array.reshape(()) for name in ("start", "delta"))
    values = jnp.arange(capacity(count), dtype=wide) * delta + start
    return Padded.of(values.astype(dtypes.canonical(dtype)), [count])


def _ceiling(x: Any) -> Any:
    whole = (jnp if isinstance(x, jax.Array) else np).ceil(x).astype(int)
    return whole.item() if isinstance(whole, np.generic) else whole
