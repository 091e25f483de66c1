"""NumPy arrays at addresses that let JAX use them on the CPU without a copy."""

from typing import Any

import numpy as np

ALIGNMENT = 64


def aligned_copy(x: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """One that nothing else holds."""
    memory = np.empty(x.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = x
    return copy
