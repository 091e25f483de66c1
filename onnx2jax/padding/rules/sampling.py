"""Reading images at places that another tensor gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels import sampling
from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import ChannelsLast
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.common import require_to_read
from onnx2jax.padding.values import Padded, same_shape
from onnx2jax.sizes.expressions import require, traced

_FILTERS = {
    "nearest": sampling.nearest_taps,
    **dict.fromkeys(("linear", "bilinear"), sampling.linear_taps),
    **dict.fromkeys(("cubic", "bicubic"), sampling.cubic_taps),
}


@rule("GridSample")
def grid_sample(call: Call) -> Any:
    rank, (batch, *points, depth) = call["x"].ndim, call["grid"].shape
    same_shape((batch, len(points), depth), (call["x"].shape[0], rank - 2, rank - 2))
    x, grid = call.lifted(call["x"]), call.lifted(call["grid"])
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if all(axis < 2 for axis in x.padded_axes):
        return carried(call.run(x=x, grid=grid), shape)
    axes = []
    for axis, length in enumerate(x.shape[2:]):
        require_to_read(length > 0, *shape)
        unit = widened(grid.array[..., -1 - axis]) + 1
        size = jnp.asarray(traced(length), unit.dtype)
        at = unit / 2 * (size - 1) if call["align_corners"] else (unit * size - 1) / 2
        axes.append([(_inside(call, i, size), weight) for i, weight in _FILTERS[call["mode"]](at)])
    images = jnp.expand_dims(jnp.arange(x.data.shape[0], dtype=np.int32), range(1, rank - 1))
    y = sampling.sample(call.ctx.channels_last(x.data), images, axes)
    return Padded.of(ChannelsLast(y.astype(x.dtype)), shape)


def _inside(call: Call, index: jax.Array, size: jax.Array) -> jax.Array:
    """The true pixel that stands for one that may lie outside, or else a negative index."""
    mode, aligned = call["padding_mode"], call["align_corners"]
    require(mode in ("zeros", "border", "reflection"))
    if mode == "zeros":
        return jnp.where(index < size, index, -1)
    if mode == "reflection":
        period = jnp.maximum(2 * (size - 1), 1) if aligned else 2 * size
        index = jnp.minimum(index % period, period - index % period - (not aligned))
    return jnp.clip(index, 0, size - 1)


@rule("RoiAlign")
def roi_align(call: Call) -> Any:
    count, _ = same_shape(call["rois"].shape, (*call["batch_indices"].shape, 4))
    x = fixed_along(call.lifted(call["x"]), [2, 3])
    require(x.shape[0] > 0)
    # A region's size decides how many samples it takes, so a padded one must be small.
    rois, images = (call.lifted(call[name]).masked(0).array for name in ("rois", "batch_indices"))
    images = jnp.where(images < traced(x.shape[0]), images, -1)
    return carried(call.run(x=x, rois=rois, batch_indices=images), (count, x.shape[1]))
