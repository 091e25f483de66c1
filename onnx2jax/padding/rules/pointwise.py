"""Operators that keep each position of a padded axis apart from the others."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import ELEMENTWISE, Call, carried, fixed_along, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched,
)
from onnx2jax.padding.rules.common import OUTSIDE, data_of, no_rule
from onnx2jax.padding.values import Padded, Shape, Sized, broadcast, product
from onnx2jax.sizes.expressions import (
    Size,
    require,
    same,
    smaller,
)


@rule(ELEMENTWISE)
def elementwise(call: Call) -> Any:
    for bound in call.inputs[1:] if call.node.is_op("Clip") else ():
        same(1 if bound is None else product(bound.shape), 1)
    call = stretched(call)
    shape = broadcast(*(x.shape for x in call.inputs if x is not None))
    return Padded.of(_dividing(call, shape).run_on([*map(data_of, call.inputs)])[0], shape)


@rule("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", "PRelu")
def aligned(call: Call) -> Any:
    """Before opset 7, the second operand may line up with other axes than the last."""
    (a, b), axis = call.inputs, call["axis"] if call["broadcast"] else None
    if call.node.is_op("PRelu") and b.ndim == 1 and a.ndim > 2:
        axis = 1
    trailing = 0 if axis is None else a.ndim - normalize_axis(axis, a.ndim) - b.ndim
    shape = broadcast(a.shape, (*b.shape, *[1] * trailing))
    call = _dividing(call, b.shape)
    return Padded.of(call.run_on([*map(data_of, call.inputs)])[0], shape)


def _dividing(call: Call, shape: Shape) -> Call:
    """A zero in the padding of a divisor is no fault."""
    divides = call.node.lowering.divisor and dtypes.is_integer(call.inputs[0].dtype)
    return call.within(shape) if divides else call


@rule("Identity")
def identity(call: Call) -> Any:
    return call["data"]


@rule("CastLike", "onnx2jax.FromBfloat16")
def like(call: Call) -> Any:
    x, example = call.inputs
    if isinstance(x, Sized) and call.node.is_op("CastLike"):
        to = dtypes.to_onnx(example.dtype)
        return call.op("Cast", x, to=to, saturate=call["saturate"], round_mode=call["round_mode"])
    return carried(call.run_on([data_of(x), np.zeros((), example.dtype)]), x.shape)


def apart(call: Call, mixed: Iterable[int]) -> Any:
    """Only the first input may be padded, and not on the `mixed` axes."""
    x, *others = call.inputs
    x = fixed_along(x, mixed)
    return carried(call.run_on([data_of(x), *others]), x.shape)


#: The axes along which each operator mixes positions.
_MIXED: dict[str, Callable[[Call], Iterable[int]]] = {
    "Trilu": lambda call: (),
    "LRN": lambda call: [1],
    "ImageScaler": lambda call: [-3],
    "Det": lambda call: [-2, -1],
    "DFT": lambda call: [*(call.dims("axis") or [-2]), -1],
}


@rule(*_MIXED)
def along_other_axes(call: Call) -> Any:
    return apart(call, _MIXED[call.node.operator](call))


@rule("BatchNormalization")
def batch_normalization(call: Call) -> Any:
    if call["training_mode"] or any(call.node.outputs[1:]):
        raise no_rule(call, "while it trains")
    return apart(call, [1] if call["spatial"] else range(1, call["x"].ndim))


@rule("onnx2jax.OnePosition")
def one_position(call: Call) -> Any:
    call, axis = stretched(call, "operands"), call["axis"]
    index, *operands = call.inputs
    [size] = broadcast(*([x.shape[axis]] for x in operands if x.ndim >= -axis), [1])
    if not isinstance(index, np.ndarray):
        return index, *operands
    start = index.item() + size * (index.item() < 0)
    call.expect(start >= 0, OUTSIDE)
    call.expect(start < size, OUTSIDE)

    def cut(x: Any) -> Any:
        length = x.shape[axis] if x.ndim >= -axis else 1
        if not isinstance(length, Size) and length == 1:
            return x
        return call.lifted(x).cut(x.ndim + axis, smaller(start, length - 1), 1)

    return np.zeros_like(index), *map(cut, operands)


@rule("DepthToSpace", "SpaceToDepth")
def blocks(call: Call) -> Any:
    x, block = fixed_along(call.lifted(call["x"]), [1]), call["blocksize"]
    batch, _, *sizes = x.shape
    if call.node.is_op("DepthToSpace"):
        return carried(call.run(x=x), (batch, 0, *(size * block for size in sizes)))
    for size in sizes:
        require(size % block == 0)
    room = (*x.data.shape[:2], *(-(-size // block) * block for size in x.data.shape[2:]))
    return carried(call.run(x=x.with_room(room)), (batch, 0, *(size // block for size in sizes)))
