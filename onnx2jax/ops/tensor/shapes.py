"""Operators that read a shape, or give the same elements another one."""

import math
from collections.abc import Sequence

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import (
    Array,
    ChannelsLast,
    Context,
    Tensor,
    Value,
    dims,
    lowering,
    namespace,
    normalize_axis,
)
from onnx2jax.lowering.values import shape_tensor


@lowering("Identity", folds=True, raw=("data",))
def identity(data: Value = None) -> Value:
    return data


@lowering("Shape", folds=True, shape_only=("data",))
def shape_of(data: Tensor, *, start: int = 0, end: int | None = None) -> NDArray:
    return shape_tensor(data.shape[start:end])


@lowering("Size", folds=True, shape_only=("data",))
def size_of(data: Tensor) -> NDArray:
    return shape_tensor(math.prod(data.shape))


@lowering("Reshape", since=5, folds=True, static=("shape",), raw=("data",))
def reshape(ctx: Context, data: Tensor, shape: NDArray, *, allowzero: int = 0) -> Tensor:
    target = dims(shape)
    if not allowzero:
        # In ONNX a 0 copies the input's size on that axis.
        target = [data.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    # PyTorch's GroupNorm reshapes to (N, groups, -1) and back, which may change nothing.
    reshaped = ctx.plain(data).reshape(target)
    return data if isinstance(data, ChannelsLast) and reshaped.shape == data.shape else reshaped


@lowering("Reshape", folds=True, raw=("data",))
def reshape_1(ctx: Context, data: Tensor, *, shape: Sequence[int]) -> Tensor:
    return reshape(ctx, data, shape_tensor(shape))


@lowering("Flatten", folds=True)
def flatten(data: Array, *, axis: int = 1) -> Array:
    if axis != data.ndim:
        axis = normalize_axis(axis, data.ndim)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@lowering("Squeeze", since=13, folds=True, static=("axes",), raw=("data",))
def squeeze(ctx: Context, data: Tensor, axes: NDArray | None = None) -> Tensor:
    return squeeze_1(ctx, data, axes=() if axes is None else dims(axes))


@lowering("Squeeze", folds=True, raw=("data",))
def squeeze_1(ctx: Context, data: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = tuple({normalize_axis(axis, data.ndim) for axis in axes})
    # TensorFlow's 1-D convolution is a 2-D one and a Squeeze.
    if isinstance(data, ChannelsLast) and min(dropped, default=0) >= 2:
        return ChannelsLast(data.stored.squeeze(tuple(axis - 1 for axis in dropped)))
    return ctx.plain(data).squeeze(dropped or None)


@lowering("Unsqueeze", since=13, folds=True, static=("axes",))
def unsqueeze(data: Array, axes: NDArray) -> Array:
    return unsqueeze_1(data, axes=dims(axes))


@lowering("Unsqueeze", folds=True)
def unsqueeze_1(data: Array, *, axes: Sequence[int]) -> Array:
    return namespace(data).expand_dims(data, tuple(axes))


@lowering("Transpose", folds=True)
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    return namespace(data).transpose(data, perm)
