"""From a model's outputs to the plain values that other runtimes give."""

from typing import Any

import jax
import numpy as np


def to_numpy(value: Any) -> Any:
    """Tensors become writable NumPy arrays, and a map holds Python scalars, sorted by key."""
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if isinstance(value, dict):
        return {key: _entry(value[key]) for key in sorted(value)}
    return np.array(value) if isinstance(value, jax.Array) else value


def _entry(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    return np.array(value) if value.ndim else value.item()
