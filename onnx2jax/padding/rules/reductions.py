"""Operators that work along whole axes. The padding is given a value that changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.pooling import lowest
from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.common import lengths_within
from onnx2jax.padding.values import Padded, Shape, product, replaced
from onnx2jax.sizes.expressions import capacity, check_int32, require, traced


def least(dtype: DType) -> Any:
    return False if dtype == np.bool_ else lowest(dtype)


def greatest(dtype: DType) -> Any:
    if dtypes.is_integer(dtype):
        return np.array(jnp.iinfo(dtype).max, dtype)
    return True if dtype == np.bool_ else np.inf


_SUMS = "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "GlobalLpPool"
_NEUTRAL: dict[str, Callable[[DType], Any]] = {
    **dict.fromkeys(_SUMS, lambda dtype: 0),
    **dict.fromkeys(("ReduceMax", "ReduceLogSumExp", "GlobalMaxPool"), least),
    "ReduceMin": greatest,
    "ReduceProd": lambda dtype: 1,
}


@rule(*_NEUTRAL)
def reduction(call: Call) -> Any:
    x, axes = _operand(call)
    if call.node.is_op("ReduceLogSumExp") and not dtypes.is_float(x.dtype):
        x = fixed_along(x, axes)  # no integer has an exponential of zero
    x = x.masked(_NEUTRAL[call.node.operator](x.dtype), axes)
    return Padded.of(call.run_on([x.data, *call.inputs[1:]])[0], _reduced(call, x.shape, axes))


@rule("ReduceMean", "GlobalAveragePool")
def mean(call: Call) -> Any:
    x, axes = _operand(call)
    shape = _reduced(call, x.shape, axes)
    if {*axes}.isdisjoint(x.padded_axes):
        return Padded.of(call.run_on([x.data, *call.inputs[1:]])[0], shape)
    if x.layout.channels_last:  # or XLA would pull whole convolutions into this kernel
        x = x.with_stored(call.ctx.barrier(x.stored, cpu_only=True))
    y = x.with_stored(true_mean(x, axes).astype(x.dtype))
    return Padded.of(y.data if len(shape) == x.ndim else y.array.squeeze(axes), shape)


def true_mean(x: Padded, axes: Sequence[int]) -> jax.Array:
    """As `x` is stored, with the axes kept, and in float32 or wider if it is a float."""
    stored = widened(x.masked(0, axes).stored)
    sums = stored.sum([*map(x.layout.axis, axes)], keepdims=True)
    check_int32(product(x.data.shape[axis] for axis in axes), x.shape)
    count = jnp.asarray(traced(product(x.shape[axis] for axis in axes))).astype(sums.dtype)
    return sums / count if dtypes.is_float(x.dtype) else lax.div(sums, jnp.maximum(count, 1))


def _operand(call: Call) -> tuple[Padded, list[int]]:
    x = call.lifted(call.inputs[0])
    if call.node.op_type.startswith("Global"):
        return x, list(range(2, x.ndim))
    everything = [] if call["noop_with_empty_axes"] else range(x.ndim)
    return x, sorted({*(call.axes("axes", x.ndim) or everything)})


def _reduced(call: Call, shape: Shape, axes: Sequence[int]) -> Shape:
    if call["keepdims"] == 0:
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@rule("ArgMax", "ArgMin")
def position(call: Call) -> Any:
    x = call.lifted(call["data"])
    axis = normalize_axis(call["axis"], x.ndim)
    size, last = x.shape[axis], call["select_last_index"]
    require(size > 0)
    x = x.cut(axis, size - 1, size, -1) if last else x  # so that a tie never goes to the padding
    x = x.masked((least if call.node.is_op("ArgMax") else greatest)(x.dtype), [axis])
    [y] = call.run(data=x, select_last_index=0)
    return Padded.of(traced(size - 1) - y if last else y, _reduced(call, x.shape, [axis]))


@rule("TopK")
def top_k(call: Call) -> Any:
    x = call.lifted(call["x"])
    axis = normalize_axis(call["axis"], x.ndim)
    [count] = lengths_within(call, "k", x.data.shape[axis])
    require(count <= x.shape[axis])
    # NaN ranks last either way, and of equal values the earlier comes first.
    worst = greatest if call["largest"] == 0 else least
    x = x.masked(np.nan if dtypes.is_float(x.dtype) else worst(x.dtype), [axis])
    most = min(capacity(count), x.data.shape[axis])
    outputs = call.run(x=x, k=np.array([most]) if call.node.input(1) else most)
    return tuple(y if y is None else Padded.of(y, replaced(x.shape, axis, count)) for y in outputs)


@rule("CumSum", "CumProd", "LogCumSumExp", "LpNormalization")
def running(call: Call) -> Any:
    x = call.lifted(call["x"])
    x = x.masked(int(call.node.is_op("CumProd")), call.axes("axis", x.ndim))
    return carried(call.run(x=x), x.shape)


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call) -> Any:
    x = call.lifted(call["x"])
    [axis] = call.axes("axis", x.ndim)
    x = x.masked(-np.inf, [axis] if call.node.lowering.since >= 13 else range(axis, x.ndim))
    return carried(call.run(x=x), x.shape)
