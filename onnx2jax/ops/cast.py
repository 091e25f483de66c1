"""Conversions between element types."""

import numpy as np
import onnx
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.lowering import Tensor, is_known, lowering
from onnx2jax.lowering.static import is_symbolic


@lowering("Cast", since=6, elementwise=True, folds=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, dtypes.from_onnx(to))


@lowering("Cast")
def cast_1(x: Tensor, *, to: str) -> Tensor:
    return cast(x, to=onnx.TensorProto.DataType.Value(to))


@lowering("CastLike", since=15, folds=True, shape_only=("like",))
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, np.dtype(np.int64) if is_symbolic(like) else like.dtype)


def convert(x: Tensor, dtype: DType) -> Tensor:
    if is_symbolic(x):
        if dtypes.is_integer(dtype):
            return x
        raise TypeError("a symbolic size has no float value")
    if any(
        t == dtypes.STRING or (t.itemsize == 1 and t.kind not in "biu") for t in (x.dtype, dtype)
    ):
        raise NotImplementedError(f"casts from {x.dtype} to {dtype} are not supported")
    if is_known(x):
        return x.astype(dtype)
    y = x.astype(dtypes.canonical(dtype))
    if dtypes.is_float(y.dtype) and y.dtype.itemsize < 4 and y.dtype != x.dtype:
        # XLA would drop a narrowing cast along with a later widening one, and so the rounding.
        return lax.optimization_barrier(y)
    return y
