"""Operators that keep each position of a padded axis apart from the others."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import ELEMENTWISE, Call, carried, fixed_along, rule
from onnx2jax.padding.sizes import NoRule, Size, require, smaller
from onnx2jax.padding.values import Padded, Sized, broadcast, fitted, varying_sizes


@rule(ELEMENTWISE)
def elementwise(call: Call) -> Any:
    shape = broadcast(*(x.shape for x in call.inputs if x is not None))
    inputs = (fitted(x, shape) for x in call.inputs)
    return carried(call.run_on([x.data if isinstance(x, Padded) else x for x in inputs]), shape)


@rule("Identity")
def identity(call: Call) -> Any:
    return call["data"]


@rule("CastLike", "onnx2jax.FromBfloat16")
def like(call: Call) -> Any:
    x, example = call.inputs
    if isinstance(x, Sized) and call.node.is_op("CastLike"):
        to = dtypes.to_onnx(example.dtype)
        return call.op("Cast", x, to=to, saturate=call["saturate"], round_mode=call["round_mode"])
    data = x.data if isinstance(x, Padded) else x
    return carried(call.run_on([data, np.zeros((), example.dtype)]), x.shape)


def _apart(operators: Iterable[str], mixed: Callable[[Call, int], Iterable[int]]) -> None:
    """Only the first input is padded, and not on the axes that `mixed(call, its rank)` gives."""

    @rule(*operators)
    def apart(call: Call) -> Any:
        x, *others = call.inputs
        x = fixed_along(x, mixed(call, x.ndim))
        return carried(call.run_on([x.data if isinstance(x, Padded) else x, *others]), x.shape)


def _scaled_axes(call: Call, rank: int) -> Iterable[int]:
    factors = [x for x in call.inputs[1:] if x is not None and x.shape not in ((), (1,))]
    if not factors:
        return ()
    attributes = [call.node.attributes, call["quantize"], call["dequantize"]]
    if any(x.ndim > 1 for x in factors) or rank == 1:
        return range(rank)
    return [given.get("axis", 1) for given in attributes if given is not None]


def _transformed_axes(call: Call, rank: int) -> Iterable[int]:
    return [*(call.dims("axis") or [-2]), -1]


def _contrib(*names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names]


_QUANTIZERS = "QuantizeLinear", "DequantizeLinear"
_apart([*_QUANTIZERS, *_contrib(*_QUANTIZERS), "onnx2jax.FakeQuantize"], _scaled_axes)
_apart(["Trilu", *_contrib("QLinearLeakyRelu", "QLinearSigmoid")], lambda call, rank: ())
_apart(["LRN", "ImageScaler"], lambda call, rank: [1])
_apart(["Det"], lambda call, rank: [-2, -1])
_apart(["DFT"], _transformed_axes)
_apart(_contrib("MatMulNBits", "MatMulBnb4"), lambda call, rank: [-1])
# Classical models take a row for each sample, or one sample alone.
_apart(
    ["onnx2jax.Prepared", "ai.onnx.ml.Binarizer", "ai.onnx.ml.Normalizer"],
    lambda call, rank: range(rank > 1, rank),
)
_apart(["ai.onnx.ml.ArrayFeatureExtractor"], lambda call, rank: [-1] if rank > 1 else range(rank))


@rule("BatchNormalization")
def batch_normalization(call: Call) -> Any:
    if call["training_mode"] or any(call.node.outputs[1:]) or not call["spatial"]:
        raise NoRule("has no rule for padding while it trains", varying_sizes(call.inputs))
    x = fixed_along(call["x"], [1])
    return carried(call.run(x=x), x.shape)


@rule("DynamicQuantizeLinear")
def dynamic_quantization(call: Call) -> Any:
    x = call.lifted(call["x"]).masked(0)  # the range always takes in zero
    return carried(call.run(x=x), x.shape)


@rule("OneHot")
def one_hot(call: Call) -> Any:
    x = call["indices"]
    axis = normalize_axis(call["axis"], x.ndim + 1)
    return carried(call.run(indices=x), (*x.shape[:axis], 0, *x.shape[axis:]))


@rule("EyeLike")
def eye_like(call: Call) -> Any:
    x = call.lifted(call["x"])
    return carried(call.run(x=x), x.shape)


@rule("onnx2jax.OnePosition")
def one_position(call: Call) -> Any:
    index, *operands = call.inputs
    axis = call["axis"]
    [size] = broadcast(*([x.shape[axis]] for x in operands if x.ndim >= -axis), [1])
    if not isinstance(index, np.ndarray):
        return index, *operands
    start = index.item() + size * (index.item() < 0)
    require(start >= 0)
    require(start < size)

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
