"""Window maxima and sums over (N, ..., C)."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels.window import Window

Combine = Callable[[jax.Array, jax.Array], jax.Array]

# Past this, the unrolled program costs more to compile than it saves.
_MOST_SHIFTS = 32


def lowest(dtype: dtypes.DType) -> Any:
    return -np.inf if dtypes.is_float(dtype) else jnp.iinfo(dtype).min


def by_window(x: jax.Array, window: Window, combine: Combine, identity: Any) -> jax.Array:
    if max(window.dilations) > 1:  # reduce_window has no gradient for a dilated maximum
        return reduce(combine, window.taps(window.padded(x, identity)))
    y: jax.Array = lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        (1, *window.shape, 1),
        (1, *window.strides, 1),
        ((0, 0), *window.pads, (0, 0)),
    )
    return y


def by_shifts(x: jax.Array, window: Window, combine: Combine, identity: Any) -> jax.Array:
    """Combine shifted views one axis at a time: on CPU, four times as fast as `by_window`."""
    if max(window.shape) > _MOST_SHIFTS:
        return by_window(x, window, combine, identity)
    for axis in range(len(window.shape)):
        line = window.along(axis)
        # Without the barrier, XLA recomputes what came before for every shift.
        x = reduce(combine, line.taps(lax.optimization_barrier(line.padded(x, identity))))
    return x


def argmax(x: jax.Array, window: Window, positions: jax.Array) -> jax.Array:
    """For each window, the entry of `positions` at its first maximum. Padding never wins."""
    values = jnp.stack(window.taps(window.padded(x, lowest(x.dtype))))
    places = jnp.stack(window.taps(window.padded(positions, -1)))
    winners = (values == values.max(axis=0)) | (values != values)
    first = jnp.argmax(winners & (places >= 0), axis=0)
    return jnp.take_along_axis(places, first[None], axis=0)[0]
