"""Operators that read a shape, or give the same elements another one."""

import math
from collections.abc import Sequence

import jax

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
from onnx2jax.ops.layouts import transposed
from onnx2jax.sizes.symbolic.sizes import (
    NeedsFixedSize,
    Size,
    is_at_least,
    require_at_least,
    require_equal,
    respelled,
    simplified,
)


@lowering(
    "Identity", folds=True, moves_items=True, raw=("data",), moves="reshape", gradient="constant"
)
def identity(data: Value = None) -> Value:
    return data


@lowering("Shape", folds=True, shape_only=("data",))
def shape_of(data: Tensor, *, start: int = 0, end: int | None = None) -> NDArray:
    return shape_tensor(data.shape[start:end])


@lowering("Size", folds=True, shape_only=("data",))
def size_of(data: Tensor) -> NDArray:
    return shape_tensor(math.prod(data.shape))


@lowering("Reshape", since=5, folds=True, static=("shape",), raw=("data",), moves="reshape")
def reshape(ctx: Context, data: Tensor, shape: NDArray, *, allowzero: int = 0) -> Tensor:
    target = dims(shape)
    if not allowzero:
        # In ONNX a 0 copies the input's size on that axis.
        target = [data.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    if any(map(jax.export.is_symbolic_dim, (*data.shape, *target))):
        reshaped: Array = _reshaped_symbolically(ctx.array(data), target, copies=not allowzero)
    else:
        reshaped = ctx.plain(data).reshape(target)
    # PyTorch's GroupNorm reshapes to (N, groups, -1) and back, which may change nothing.
    return data if isinstance(data, ChannelsLast) and reshaped.shape == data.shape else reshaped


def _reshaped_symbolically(x: jax.Array, target: list[Size], *, copies: bool) -> jax.Array:
    old, new = list(x.shape), []
    for axis, size in enumerate(target):
        if jax.export.is_symbolic_dim(size):
            # It must not come to -1 in a call, or to a 0 that stands for another size.
            require_at_least(size, int(copies and size not in x.shape[axis : axis + 1]))
        if size in old:
            old.remove(size)
        elif size != -1:
            new.append(size)
    if target.count(-1) == 1:
        require_at_least(math.prod(size for size in target if size != -1), 1)
        new.append(simplified(math.prod(old) // math.prod(new)))
        target = [new[-1] if size == -1 else size for size in target]
    if x.size != math.prod(target) and require_equal(math.prod(old), math.prod(new), alias=False):
        x = respelled(x.reshape(x.size), (math.prod(target),))
    return x.reshape(target)


@lowering("Reshape", folds=True, raw=("data",), moves="reshape")
def reshape_1(ctx: Context, data: Tensor, *, shape: Sequence[int]) -> Tensor:
    return reshape(ctx, data, shape_tensor(shape))


@lowering("Flatten", folds=True, moves="reshape")
def flatten(data: Array, *, axis: int = 1) -> Array:
    if axis != data.ndim:
        axis = normalize_axis(axis, data.ndim)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@lowering("Squeeze", since=13, folds=True, static=("axes",), raw=("data",), moves="reshape")
def squeeze(ctx: Context, data: Tensor, axes: NDArray | None = None) -> Tensor:
    return squeeze_1(ctx, data, axes=() if axes is None else dims(axes))


@lowering("Squeeze", folds=True, raw=("data",), moves="reshape")
def squeeze_1(ctx: Context, data: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = tuple({normalize_axis(axis, data.ndim) for axis in axes})
    for axis in dropped:
        require_equal(data.shape[axis], 1)
    unsure = [size for size in data.shape if not isinstance(size, int) and not is_at_least(size, 2)]
    if unsure and not dropped:
        raise NeedsFixedSize("it names no axes, so its rank depends on which sizes are 1", *unsure)
    # TensorFlow's 1-D convolution is a 2-D one and a Squeeze.
    if isinstance(data, ChannelsLast) and min(dropped, default=0) >= 2:
        return ChannelsLast(data.stored.squeeze(tuple(axis - 1 for axis in dropped)))
    return ctx.plain(data).squeeze(dropped or None)


@lowering("Unsqueeze", since=13, folds=True, static=("axes",), moves="reshape")
def unsqueeze(data: Array, axes: NDArray) -> Array:
    return unsqueeze_1(data, axes=dims(axes))


@lowering("Unsqueeze", folds=True, moves="reshape")
def unsqueeze_1(data: Array, *, axes: Sequence[int]) -> Array:
    return namespace(data).expand_dims(data, tuple(axes))


@lowering("Transpose", folds=True, moves="transpose")
def transpose(ctx: Context, data: Array, *, perm: Sequence[int] | None = None) -> Tensor:
    if not (ctx.native and isinstance(data, jax.Array) and ctx.is_argument(data)):
        return namespace(data).transpose(data, perm)
    order = tuple(reversed(range(data.ndim)) if perm is None else perm)
    if data.ndim > 2 and order == (0, data.ndim - 1, *range(1, data.ndim - 1)):
        return ChannelsLast(data)  # a convolution would turn it back
    return transposed(ctx, data, order)
