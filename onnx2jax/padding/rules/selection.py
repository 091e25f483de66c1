"""Selecting as many elements as the values decide. The input's size is the bound."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, fixed_along, rule
from onnx2jax.padding.values import Padded, Sized, replaced, vector
from onnx2jax.passes.prepare import bounded
from onnx2jax.sizes.expressions import agree, holds, is_proved, same, smaller, traced


@rule("NonZero")
def nonzero(call: Call) -> Any:
    flags = call.values[call.node.inputs[0]]
    x = call.lifted(call["x"]).masked(0).array
    count, rows = bounded.nonzero(x, bound=x.size)
    return Padded.of(rows, [x.ndim, call.env.count(count, x.size, flags)])


@rule("Compress")
def compress(call: Call) -> Any:
    x, axis = call["data"], call["axis"]
    if axis is None:
        x, axis = call.op("Reshape", x, vector([-1])), 0
    x, condition = call.lifted(x), call["condition"]
    axis, [length] = normalize_axis(axis, x.ndim), condition.shape
    # Flags past the true end select nothing. A padded direct call falls back if there are any.
    is_within = not is_proved(x.shape[axis]) or holds(length <= x.shape[axis])
    if isinstance(condition, np.ndarray) and is_within:
        return call.op("Gather", x, np.flatnonzero(condition[: x.data.shape[axis]]), axis=axis)
    flags = call.values[call.node.inputs[1]]  # as it came, so that one mask has one count
    if not agree(used := smaller(length, x.shape[axis]), length):
        flags = call.lifted(condition).cut(0, 0, used)
    rows = call.lifted(call.op("NonZero", flags))
    return x.taken(axis, rows.shape[1], lambda _: rows.array[0])


@rule("Unique")
def unique(call: Call) -> Any:
    x, axis = call.lifted(call["x"]), call["axis"]
    if axis is None:
        x, axis = call.lifted(call.op("Reshape", x, vector([-1]))), 0
    axis = normalize_axis(axis, x.ndim)
    x = Padded(x.array, x.shape).masked(0, {*range(x.ndim)} - {axis})
    length, most = x.shape[axis], max(x.data.shape[axis], 1)
    data = x.with_room(replaced(x.data.shape, axis, most)).array
    # Padding that repeats the first slice adds no value, and only that one's count is too high.
    if (inside := x.inside([axis])) is not None:
        data = jnp.where(inside, data, lax.slice_in_dim(data, 0, 1, axis=axis))
    found = bounded.unique(data, bound=most, axis=axis, sorted=call["sorted"])
    count, y, first, inverse, counts = found
    counts = counts.at[inverse[0]].add(traced(length) - most)
    size = call.env.count(jnp.minimum(count, traced(length)), x.data.shape[axis])
    shapes = replaced(x.shape, axis, size), [size], [length], [size]
    return tuple(map(Padded.of, (y, first, inverse, counts), shapes))


@rule("NonMaxSuppression")
def non_max_suppression(call: Call) -> Any:
    boxes = fixed_along(call.lifted(call["boxes"]), [0, 2])
    scores = fixed_along(call.lifted(call["scores"]), [0, 1])
    images, classes, size = scores.shape
    size = same(size, boxes.shape[1])
    boxes = Padded.of(boxes.data, replaced(boxes.shape, 1, size)).masked(0)
    scores = Padded.of(scores.data, (images, classes, size)).masked(np.nan)  # never picked
    per_class = call["per_class"]
    per_class = per_class.array if isinstance(per_class, Sized) else per_class
    thresholds: list[Any] = [
        x if x is None or isinstance(x, np.ndarray) else call.lifted(x).array
        for x in (call["iou_threshold"], call["score_threshold"])
    ]
    most = scores.data.shape[2]
    if isinstance(per_class, np.ndarray):
        most = min(most, max(per_class.item(), 0))
    most *= images * classes
    count, rows = bounded.non_max_suppression(
        call.context,
        boxes.array,
        scores.array,
        per_class,
        *thresholds,
        bound=max(most, 1),
        **call.node.attributes,
    )
    return Padded.of(rows, [call.env.count(count, most), 3])
