"""Weights of a few bits, with a scale for each block of them."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.bits import regrouped
from onnx2jax.kernels.padding import resized
from onnx2jax.lowering import Context, Tensor, lowering, normalize_axis
from onnx2jax.ops._attributes import require
from onnx2jax.ops._products import product
from onnx2jax.ops._quantizing import dequantized


@lowering(
    "MatMulNBits",
    domain="com.microsoft",
    raw=("b", "scales", "zeros", "g_idx"),
    untrained=("scales", "zeros"),
)
def mat_mul_n_bits(
    ctx: Context,
    a: jax.Array,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor = None,
    g_idx: Tensor = None,
    bias: jax.Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision allowed; we always use that of `a`
    weight_prepacked: int = 0,
) -> jax.Array:
    require("bits", bits, range(2, 9))
    require("weight_prepacked", weight_prepacked, (0,))  # the others are layouts for CUDA
    if b.size == 0:  # an omitted projection
        y = jnp.zeros((*a.shape[:-1], N), a.dtype)
        return y if bias is None else y + bias
    if b.size != (size := N * -(-K // block_size) * block_size * bits // 8):
        raise ValueError(f"K, N, bits and block_size call for {size} bytes, not {b.size}")
    stored = [tensor for tensor in (b, scales, zeros) if tensor is not None]
    if ctx.options.compact_weights or g_idx is not None:
        columns = [ctx.packed(_as_columns, tensor, count=N) for tensor in stored]
        weight: Tensor = _decoded(
            *columns, bits=bits, block_size=block_size, rows=K, blocks=ctx.array(g_idx)
        )
    else:
        weight = ctx.derived(_float_weight, *stored, bits=bits, block_size=block_size, shape=(K, N))
    y = product(ctx, a, weight).astype(a.dtype)
    return y if bias is None else y + bias


def _as_columns(x: jax.Array, count: int) -> jax.Array:
    """The file has a row for each output. Products are faster with a column for each."""
    return x.reshape(count, -1).T


def _float_weight(
    *stored: jax.Array, bits: int, block_size: int, shape: tuple[int, int]
) -> jax.Array:
    columns = (_as_columns(tensor, shape[1]) for tensor in stored)
    return _decoded(*columns, bits=bits, block_size=block_size, rows=shape[0])


def _decoded(
    packed: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None = None,
    *,
    bits: int,
    block_size: int,
    rows: int,
    blocks: jax.Array | None = None,
) -> jax.Array:
    """The K x N weight, from `_as_columns` of its parts. `blocks` gives each row's block."""
    if zeros is None:
        zeros = jnp.full(scales.shape, 1 << (bits - 1), np.uint8)
    elif zeros.dtype == np.uint8:
        zeros = regrouped(zeros, 8, bits, 0)[: len(scales)]
    codes = regrouped(packed, 8, bits, 0)
    if blocks is None:
        grouped = codes.reshape(len(scales), block_size, -1)
        values = dequantized(grouped, scales[:, None], zeros[:, None]).reshape(codes.shape)[:rows]
    else:
        values = dequantized(codes[:rows], scales[blocks[:rows]], zeros[blocks[:rows]])
    weight: jax.Array = values.astype(scales.dtype)
    return weight


@lowering("GatherBlockQuantized", domain="com.microsoft", untrained=("scales",))
def gather_block_quantized(
    data: jax.Array,
    indices: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> jax.Array:
    """Only the rows that are asked for are decoded. An index out of range gives zeros."""
    axis, blocked = (normalize_axis(a, data.ndim) for a in (gather_axis, quantize_axis))
    packed = data.dtype == np.uint8
    if packed:
        require("bits", bits, (2, 4, 8))
        require("gather_axis", axis, (0,))
    size, length = data.shape[axis], block_size or data.shape[blocked]
    rows = jnp.where(indices < 0, indices + size, indices).reshape(-1)

    def gathered(x: jax.Array, at: jax.Array) -> jax.Array:
        x = jnp.take(x, at, axis, mode="clip")
        return regrouped(x, 8, bits, x.ndim - 1) if x.dtype == np.uint8 else x

    codes = gathered(data, rows)

    def spread(x: jax.Array) -> jax.Array:
        """The scale or zero point of each code."""
        if blocked == axis:
            return gathered(x, rows // length)
        return resized(gathered(x, rows).repeat(length, blocked), codes.shape[blocked], blocked)

    default = np.uint8(1 << (bits - 1)) if packed else None
    values = dequantized(codes, spread(scales), default if zeros is None else spread(zeros))
    inside = ((rows >= 0) & (rows < size)).reshape(-1, *[1] * (data.ndim - axis - 1))
    shape = (*codes.shape[:axis], *indices.shape, *codes.shape[axis + 1 :])
    return jnp.where(inside, values, 0).astype(scales.dtype).reshape(shape)
