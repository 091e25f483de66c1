"""Reductions over axes. Half-precision inputs accumulate in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.normalization import root
from onnx2jax.kernels.pooling import lowest
from onnx2jax.lowering import (
    Array,
    Context,
    Tensor,
    dims,
    is_known,
    lowering,
    namespace,
    normalize_axis,
)
from onnx2jax.lowering.discarding import by_element
from onnx2jax.ops.math.arithmetic import absolute
from onnx2jax.support import compat

#: Reduces over the axes, and keeps them with size 1. It gets a known array only if it folds.
Reducer = Callable[[Any, tuple[int, ...]], Array]


def reduce_axes(
    ctx: Context, reducer: Reducer, data: Tensor, axes: Sequence[int], keepdims: int = 1
) -> Tensor:
    axes = tuple({normalize_axis(axis, data.ndim) for axis in axes})
    layout, [stored] = ctx.stored(data)
    if layout.channels_last:
        # On CPU, XLA would pull whole convolutions into this kernel, and run them slowly there.
        stored = ctx.barrier(ctx.array(stored), cpu_only=True)
    wide = stored.astype(dtypes.accumulator(stored.dtype))
    result = layout.wrap(reducer(wide, tuple(map(layout.axis, axes))).astype(stored.dtype))
    return result if keepdims else ctx.plain(result).squeeze(axes)


def _reduction(
    op_type: str, *, axes_input_since: int = 18, **traits: Any
) -> Callable[[Reducer], Reducer]:
    def register(reducer: Reducer) -> Reducer:
        @lowering(op_type, raw=("data",), **traits)
        def by_attribute(
            ctx: Context, data: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1
        ) -> Tensor:
            return reduce_axes(ctx, reducer, data, axes or range(data.ndim), keepdims)

        @lowering(op_type, since=axes_input_since, raw=("data",), static=("axes",), **traits)
        def by_input(
            ctx: Context,
            data: Tensor,
            axes: NDArray | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            chosen = [] if axes is None else dims(axes)
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(data.ndim))
            return reduce_axes(ctx, reducer, data, chosen, keepdims)

        return reducer

    return register


@_reduction("ReduceSum", axes_input_since=13, folds=True)
def total(x: Array, axes: tuple[int, ...]) -> Array:
    return namespace(x).sum(x, axes, dtype=x.dtype, keepdims=True)


@_reduction("ReduceProd", folds=True, gradient="mixing")
def product(x: Array, axes: tuple[int, ...]) -> Array:
    return namespace(x).prod(x, axes, dtype=x.dtype, keepdims=True)


@_reduction("ReduceMax", folds=True, gradient="ranking")
def maximum(x: Array, axes: tuple[int, ...]) -> Array:
    initial = False if x.dtype == np.bool_ else lowest(x.dtype)
    y = namespace(x).max(x, axes, keepdims=True, initial=initial)
    return y if is_known(x) else compat.keeping_nans(jnp.asarray(y), x, axes)


@_reduction("ReduceMin", folds=True, gradient="ranking")
def minimum(x: Array, axes: tuple[int, ...]) -> Array:
    if x.dtype == np.bool_:
        return ~maximum(~x, axes)
    initial = np.inf if dtypes.is_float(x.dtype) else jnp.iinfo(x.dtype).max
    y = namespace(x).min(x, axes, keepdims=True, initial=np.array(initial, x.dtype))
    return y if is_known(x) else compat.keeping_nans(jnp.asarray(y), x, axes)


@_reduction("ReduceMean")
def mean(x: Array, axes: tuple[int, ...]) -> Array:
    if dtypes.is_float(x.dtype):
        return jnp.mean(x, axes, keepdims=True)
    sums = jnp.sum(x, axes, keepdims=True)
    count = jax.core.max_dim(math.prod(x.shape[axis] for axis in axes), 1)
    return lax.div(sums, jnp.asarray(count, sums.dtype))


@_reduction("ReduceL1", folds=True)
def l1_norm(x: Array, axes: tuple[int, ...]) -> Array:
    return total(absolute(x), axes)


@_reduction("ReduceSumSquare", folds=True, gradient="mixing")
def sum_of_squares(x: Array, axes: tuple[int, ...]) -> Array:
    return total(x * x, axes)


@_reduction("ReduceL2", gradient="mixing")
def l2_norm(x: Array, axes: tuple[int, ...]) -> Array:
    return root(jnp.asarray(sum_of_squares(_as_float(x), axes)))


@_reduction("ReduceLogSum")
def log_sum(x: Array, axes: tuple[int, ...]) -> Array:
    # A sum of zero that a Where discards must not spoil the gradient.
    logarithm: Array = by_element(lambda sums: [jnp.log(*sums)], [total(_as_float(x), axes)])[0]
    return logarithm


@_reduction("ReduceLogSumExp", gradient="ranking")
def log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    return jax.nn.logsumexp(_as_float(x), axes, keepdims=True)


def _as_float(x: Array) -> jax.Array:
    return jnp.asarray(x, x.dtype if dtypes.is_float(x.dtype) else dtypes.double())


def _arg_reduction(op_type: str, find: Callable[..., jax.Array]) -> None:
    @lowering(op_type, gradient="zero")
    def position(
        data: jax.Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> jax.Array:
        axis = normalize_axis(axis, data.ndim)
        if select_last_index:
            return data.shape[axis] - 1 - find(jnp.flip(data, axis), axis, keepdims=bool(keepdims))
        return find(data, axis, keepdims=bool(keepdims))


_arg_reduction("ArgMax", jnp.argmax)
_arg_reduction("ArgMin", jnp.argmin)
