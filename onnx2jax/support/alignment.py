"""NumPy arrays at addresses that let JAX use them on the CPU without a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_ALIGNMENT = 64


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    size = math.prod(shape) * dtype.itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def aligned_copy(x: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """One that nothing else holds."""
    copy = aligned_zeros(x.shape, x.dtype)
    copy[...] = x
    return copy
