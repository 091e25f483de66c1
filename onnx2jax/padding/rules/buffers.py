"""A few rows times a buffer, such as a decoder's cache, which is read where it lies.

Exporters transpose, repeat and scale a cache before they multiply by it, and each of those would
copy all of it. These rules look through such nodes, and XLA then drops them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.ops.nn.filled import FEW_ROWS, times_filled
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.products import product_shape
from onnx2jax.padding.values import Padded
from onnx2jax.sizes.expressions import Size, capacity, simplified, traced

_PROBED_ROWS = 7


@rule("MatMul", first=True)
def mat_mul(call: Call) -> Any:
    times = _times(call, call.node.inputs[1], call["a"].shape[:-1])
    return times(call["a"]) if times else NotImplemented


@rule("onnx2jax.Attention", first=True)
def spelled_out(call: Call) -> Any:
    rows = call["query"].shape[:-1]
    times_keys, times_values = (_times(call, name, rows) for name in call.node.inputs[1:3])
    others = {name: call[name] for name in ("scale", "mask", "fill", "bias")}
    if not (times_keys and times_values) or any(x.ndim > len(rows) + 1 for x in _given(others)):
        return NotImplemented
    wide = dtypes.to_onnx(dtypes.accumulator(call["query"].dtype))

    def widened(name: str) -> Any:
        return call.op("Cast", call[name], to=wide)

    scores = times_keys(widened("query"))
    if call["scale"] is not None:
        scores = call.op("Div" if call["divide"] else "Mul", scores, widened("scale"))
    if call["mask"] is not None:
        choices = (widened("fill"), scores) if call["hide"] else (scores, widened("fill"))
        scores = call.op("Where", call["mask"], *choices)
    if call["bias"] is not None:
        scores = call.op("Add", scores, widened("bias"))
    weights = call.op("Softmax", scores, axis=-1)
    if call["clear_nan"]:
        weights = call.op("Where", call.op("IsNaN", weights), np.zeros((), weights.dtype), weights)
    if weights.shape[:-2] != rows[:-1]:  # a mask has added heads
        return NotImplemented
    return call.op("Cast", times_values(weights), to=dtypes.to_onnx(call["query"].dtype))


def _given(inputs: dict[str, Any]) -> list[Any]:
    return [x for x in inputs.values() if x is not None]


def _times(call: Call, name: str, rows: tuple[Any, ...]) -> Callable[[Any], Padded] | None:
    """What multiplies these rows by the value, if they are few and it is a view of a buffer."""
    view = call.env.buffers.get(name)
    if view is None or not isinstance(buffer := call.values.get(view.buffer), Padded):
        return None
    buffer, right = call.lifted(buffer), call.values[name]
    heads = rows[:-1]
    if buffer.padded_axes != [buffer.ndim - 2] or any(isinstance(size, Size) for size in heads):
        return None
    count = math.prod(buffer.shape[:-2])
    if heads != right.shape[:-2] or math.prod(map(capacity, rows)) > FEW_ROWS * count:
        return None

    # What the nodes do to a few numbered rows, they do to any number of them.
    def probed(x: Any) -> list[int] | None:
        sizes = [*map(simplified, x.shape)]
        varying = [size for size in sizes if isinstance(size, Size)]
        is_whole = len(varying) == 1 and varying[0] is buffer.shape[-2]
        return (
            [_PROBED_ROWS if size is varying[0] else size for size in sizes] if is_whole else None
        )

    numbered = np.arange(count * _PROBED_ROWS * buffer.shape[-1]).reshape(count, _PROBED_ROWS, -1)
    seen = numbered.reshape(probed(buffer) or ())
    factor: Any = 1
    for node in view.nodes:
        result = call.values[node.outputs[0]]
        if (shape := probed(result)) is None or result.dtype not in (buffer.dtype, np.float32):
            return None
        if node.is_op("Mul"):
            scale = call.values[node.inputs[1]]
            if isinstance(scale, Padded) or math.prod(scale.shape) != 1:
                return None
            factor = factor * call.lifted(scale).array.reshape(())
        if node.is_op("Transpose"):
            seen = seen.transpose(node.attribute("perm"))
        seen = np.broadcast_to(seen, shape) if node.is_op("Expand") else seen.reshape(shape)
    turned = isinstance(simplified(right.shape[-1]), Size)
    seen = (seen.mT if turned else seen).reshape(-1, *numbered.shape[1:])
    if not np.array_equal(seen, numbered.repeat(len(seen) // count, 0)):
        return None

    def times(left: Any) -> Padded:
        shape = product_shape(left, right)
        length, rows = traced(buffer.shape[-2]), call.lifted(left).array
        y = times_filled(call.ctx, length, rows, buffer.array, turned=turned)
        return Padded.of((y * factor).astype(y.dtype), shape)

    return times
