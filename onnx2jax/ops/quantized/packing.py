"""Packing small codes into words, and decoding packed weights."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import onnx

from onnx2jax import dtypes
from onnx2jax.dtypes import DType, NDArray
from onnx2jax.kernels import gguf
from onnx2jax.kernels.bits import digits, numbers, regrouped
from onnx2jax.kernels.concat_split import resized
from onnx2jax.lowering import Array, dims, lowering, normalize_axis
from onnx2jax.ops.attributes import require_one_of
from onnx2jax.ops.tensor.cast import convert


@lowering("Pack", since=29)
def pack(
    x: jax.Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = onnx.TensorProto.UINT8,
    radix: int | None = None,
) -> jax.Array:
    require_one_of("output_type", output_type, (onnx.TensorProto.UINT8, onnx.TensorProto.UINT32))
    axis, word = normalize_axis(axis, x.ndim), dtypes.from_onnx(output_type)
    radix, group_size, width = _grouping(bits, radix, group_size)
    groups = numbers(x.astype(_holder(width, word)), radix, group_size, axis)
    return regrouped(groups, width, dtypes.bits(word), axis).astype(word)


@lowering("Unpack", since=29, static=("count",))
def unpack(
    x: jax.Array,
    count: NDArray,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> jax.Array:
    axis, word_bits, (size,) = normalize_axis(axis, x.ndim), dtypes.bits(x.dtype), dims(count)
    radix, group_size, width = _grouping(bits, radix, group_size)
    words = ((size + group_size - 1) // group_size * width + word_bits - 1) // word_bits
    if size < 0 or x.shape[axis] != words:
        raise ValueError(f"{size} codes take {words} words, but there are {x.shape[axis]}")
    groups = regrouped(x.astype(_holder(width, x.dtype)), word_bits, width, axis)
    return resized(digits(groups, radix, group_size, axis), size, axis).astype(np.uint8)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        require_one_of("bits", bits, range(1, 9))
        return 1 << bits, 1, bits
    if bits is not None or radix is None or group_size is None:
        raise ValueError("it needs either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63):
        raise ValueError(f"groups of {group_size} codes of radix {radix} are out of range")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _holder(width: int, word: DType) -> DType:
    if width > 32:
        dtypes.require_64_bits()
    return np.promote_types(np.min_scalar_type(2**width - 1), word)


@lowering("DequantizePacked", since=29)
def dequantize_packed(
    x: jax.Array, *, format: str, shape: Sequence[int], output_dtype: int = onnx.TensorProto.FLOAT
) -> Array:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in gguf.FORMATS:
        raise ValueError(
            f"the format {format!r} is not supported. Requantise the weight to one of the gguf "
            f"formats that need no large codebook: {', '.join(gguf.FORMATS)}"
        )
    layout = gguf.FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise ValueError(f"shape {list(shape)} must end in a multiple of {layout.elements}")
    blocks = math.prod(shape) // layout.elements
    if x.shape != (blocks * layout.size,):
        raise ValueError(f"shape {list(shape)} takes a vector of {blocks * layout.size} bytes")
    values = jax.vmap(layout.decode)(x.reshape(blocks, layout.size))
    return convert(values.reshape(shape), dtypes.from_onnx(output_dtype))
