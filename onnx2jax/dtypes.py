"""ONNX element types as NumPy dtypes, and the rules for 64-bit values."""

from functools import cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, Any]

STRING: DType = np.dtype(object)


def from_onnx(element_type: int) -> DType:
    """The dtype of a `TensorProto.DataType`. Strings are object arrays of `str`."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ValueError(f"{element_type} is not an ONNX element type") from None


def to_onnx(dtype: DTypeLike) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def is_float(dtype: DTypeLike) -> bool:
    # Unlike NumPy's test, JAX's knows bfloat16 and the smaller kinds.
    return jnp.issubdtype(np.dtype(dtype), jnp.floating)


def is_integer(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(np.dtype(dtype), jnp.integer)


@cache  # each call asks, and NumPy spells a name out anew each time
def is_float6(dtype: DTypeLike) -> bool:
    """Whether this is one of the 6-bit floats, for which XLA has no working kernels."""
    return np.dtype(dtype).name.startswith("float6_")


def bits(dtype: DTypeLike) -> int:
    """The width of one element. NumPy gives even the narrowest a whole byte."""
    if is_float(dtype):
        return int(jnp.finfo(dtype).bits)
    return int(jnp.iinfo(dtype).bits) if is_integer(dtype) else 8 * np.dtype(dtype).itemsize


def is_string(value: object) -> bool:
    """Whether this is an array of strings. Object arrays also carry symbolic dimensions."""
    if not isinstance(value, np.ndarray) or value.dtype != STRING:
        return False
    return value.size == 0 or isinstance(value.flat[0], str)


def canonical(dtype: DTypeLike) -> DType:
    """The dtype that JAX computes in: 64-bit types are 32-bit unless x64 is enabled."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def x64_enabled() -> bool:
    return canonical(np.int64).itemsize == 8


def accumulator(dtype: DTypeLike) -> DType:
    """The dtype to sum in: float32 for the narrower floats, otherwise the dtype itself."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def unshared(value: Any) -> Any:
    """A new view of a 64-bit NumPy array; anything else as it is.

    JAX remembers its conversion of an array by the array's identity, whatever x64 was at the time.
    So an array that outlives a call must never reach JAX itself.
    """
    return value.view() if type(value) is np.ndarray and value.itemsize >= 8 else value


def narrow(array: NDArray, *, open_ends: bool = True) -> NDArray:
    """The array in its canonical dtype, provided that no value overflows.

    With `open_ends`, the largest and smallest values of its type become those of the new one.
    """
    target = canonical(array.dtype)
    if target == array.dtype:
        return array.view()  # see `unshared`
    if open_ends and target.kind != "c":
        info: Any = np.iinfo if is_integer(target) else np.finfo
        wide, held = info(array.dtype), info(target)
        is_end = (array == wide.max) | (array == wide.min)
        if target.kind == "i":
            is_end |= array == -wide.max  # as PyTorch writes it
        array = np.where(is_end, np.clip(array, held.min, held.max), array)
    with np.errstate(over="ignore"):
        narrowed = array.astype(target)
    lost = narrowed != array if is_integer(target) else np.isinf(narrowed) & np.isfinite(array)
    if lost.any():
        raise OverflowError(
            f"the {array.dtype} value {array[lost].flat[0]} does not fit in {target}, which JAX "
            "uses under a transformation while x64 is off. Call the model outside the "
            "transformation, or run both inside `with jax.enable_x64(True):`"
        )
    return narrowed
