"""3x3 convolution by Winograd's minimal filtering, F(m x m, 3 x 3), over (N, H, W, C).

Each (m + 2)-square tile of the input gives an m-square tile of the output. With m = 4 that takes a
quarter of the multiplications, and with m = 2 four ninths. All three steps are matrix products.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.window import Window

# Where each polynomial is evaluated, besides at infinity. Small magnitudes keep the error low.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


def tile_size(results: tuple[int, ...], kernel: tuple[int, ...], window: Window) -> int | None:
    """The m that is fastest on CPU for outputs of these sizes, or None if none pays."""
    if window.shape != (3, 3) or window.strides != (1, 1) or window.dilations != (1, 1):
        return None
    # With few channels, the transforms cost what the products save. With few tiles, reading the
    # larger transformed kernel does.
    if min(kernel[:2]) < 128 or min(results) < 7:
        return None
    return 4 if results[0] * results[1] >= 14 * 14 else 2


def pack(w: jax.Array, *, tile: int) -> jax.Array:
    """From (outputs, inputs, 3, 3) to (points, inputs, outputs)."""
    transform = _evaluation(tile, 3)
    return jnp.einsum(
        "pk,oik->pio", _square(transform), w.reshape(*w.shape[:2], 9), precision="highest"
    )


def convolve(x: jax.Array, packed: jax.Array, window: Window, groups: int, tile: int) -> jax.Array:
    batch, *sizes, channels = x.shape
    outputs = packed.shape[-1]
    height, width = window.output_sizes(sizes)
    rows, columns, span = -(-height // tile), -(-width // tile), tile + 2
    # One more whole tile on each axis, so that every cell of a window is a plain slice.
    pads = zip(window.pads, (rows, columns), sizes, strict=True)
    config = [(before, (count + 1) * tile - size - before, 0) for (before, _), count, size in pads]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *config, (0, 0, 0)])
    x = lax.optimization_barrier(x.reshape(batch, rows + 1, tile, columns + 1, tile, channels))
    cells = [divmod(index, tile) for index in range(span)]
    tiles = jnp.stack(
        [x[:, a : a + rows, i, b : b + columns, j] for a, i in cells for b, j in cells]
    )
    into, back = np.linalg.inv(_evaluation(tile, span)).T, _evaluation(tile, tile).T
    points = (_square(into) @ lax.collapse(tiles, 1)).reshape(
        span * span, batch * rows * columns, channels
    )
    y = _square(back) @ lax.collapse(points @ packed, 1)
    y = y.reshape(tile, tile, batch, rows, columns, outputs).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch, rows * tile, columns * tile, outputs)[:, :height, :width]


def _evaluation(tile: int, coefficients: int) -> NDArray:
    """The matrix that evaluates a polynomial at each of the points."""
    finite = np.vander(np.array(_POINTS[tile], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def _square(transform: NDArray) -> jax.Array:
    """The same transform along both axes of a flattened tile."""
    return jnp.asarray(np.kron(transform, transform).astype(np.float32))
