"""Fixed-size forms of the operators whose result size depends on values.

Each gives the true size first. Its other outputs are cut to `bound` or padded with zeros, which
are valid indices for whatever gathers with them.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels.padding import resized
from onnx2jax.lowering import INTERNAL, Context, Tensor, is_known, lowering, normalize_axis
from onnx2jax.ops.math.top_k import top_k
from onnx2jax.ops.tensor.creation import range_dtype
from onnx2jax.ops.tensor.indexing import check_range
from onnx2jax.ops.vision.boxes import check_detections, corners, suppressed

Results = tuple[jax.Array, ...]

# How many of a class's best boxes are settled among themselves, before any other is looked at.
_SHORTLISTS = (1024, 64)


def _int64(x: jax.Array) -> jax.Array:
    return x.astype(dtypes.canonical(np.int64))


def _fitted(x: jax.Array, count: jax.Array, bound: int, axis: int = 0) -> jax.Array:
    """The first `count` slices along the axis, in `bound` places."""
    x = jnp.moveaxis(resized(x, bound, axis), axis, -1)
    return jnp.moveaxis(jnp.where(jnp.arange(bound) < count, x, jnp.zeros_like(x)), -1, axis)


@lowering("BoundedNonZero", domain=INTERNAL)
def nonzero(x: jax.Array, *, bound: int) -> Results:
    rows = jnp.stack(jnp.nonzero(x, size=bound)) if x.ndim else jnp.zeros((0, bound), np.int32)
    return _int64(jnp.count_nonzero(x)), _int64(rows)


@lowering("BoundedCompress", domain=INTERNAL)
def compress(x: jax.Array, condition: jax.Array, *, bound: int, axis: int | None = None) -> Results:
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis(axis, x.ndim)
    if condition.ndim != 1:
        raise ValueError(f"its condition must have rank 1, not {condition.ndim}")
    count, rows = nonzero(condition[: x.shape[axis]], bound=min(bound, x.shape[axis]))
    return count, _fitted(jnp.take(x, rows[0], axis), count, bound, axis)


@lowering("BoundedUnique", domain=INTERNAL)
def unique(x: jax.Array, *, bound: int, axis: int | None = None, sorted: int = 1) -> Results:
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    _, first, inverse, counts = jnp.unique(x, True, True, True, axis, size=size)
    count, inverse = jnp.count_nonzero(counts), inverse.reshape(-1)
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, first, size))
        first, inverse, counts = first[order], jnp.argsort(order)[inverse], counts[order]
    values = _fitted(jnp.take(x, first[:bound], axis), count, bound, axis)
    first, counts = (_int64(_fitted(y, count, bound)) for y in (first, counts))
    return _int64(count), values, first, _int64(inverse), counts


@lowering("BoundedTopK", domain=INTERNAL)
def bounded_top_k(
    ctx: Context,
    x: jax.Array,
    k: jax.Array,
    *,
    bound: int,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> Results:
    axis, count = normalize_axis(axis, x.ndim), k.reshape(())
    check_range(
        ctx, count, 0, x.shape[axis], f"k {{}} does not fit an axis of size {x.shape[axis]}"
    )
    best = top_k(x, np.array(min(bound, x.shape[axis])), axis=axis, largest=largest)
    return count, *(_fitted(jnp.asarray(y), count, bound, axis) for y in best)


@lowering("BoundedRange", domain=INTERNAL)
def arange(
    ctx: Context,
    start: jax.Array,
    limit: jax.Array,
    delta: jax.Array,
    *,
    bound: int,
    stash_type: int = 1,
) -> Results:
    wide = range_dtype(start.dtype, stash_type)
    first, last, step = (x.reshape(()).astype(wide) for x in (start, limit, delta))
    ctx.refuse(step == 0, "its delta is zero")
    if dtypes.is_integer(wide):
        count = -((_int64(first) - _int64(last)) // _int64(step))
    else:
        exact = dtypes.double()
        span = last.astype(exact) - first.astype(exact)
        # XLA would multiply by a constant divisor's reciprocal, and miss a whole quotient.
        count = _int64(jnp.ceil(span / lax.optimization_barrier(step.astype(exact))))
    count = jnp.maximum(count, 0)
    values = jnp.arange(bound, dtype=wide) * step + first
    return count, _fitted(values.astype(start.dtype), count, bound)


@lowering("BoundedNonMaxSuppression", domain=INTERNAL, raw=("per_class", "iou_threshold"))
def non_max_suppression(
    ctx: Context,
    boxes: jax.Array,
    scores: jax.Array,
    per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: jax.Array | None = None,
    *,
    bound: int,
    center_point_box: int = 0,
) -> Results:
    check_detections(boxes, scores)
    if per_class is None or scores.size == 0:
        return _int64(jnp.zeros(())), _int64(jnp.zeros((bound, 3)))
    if is_known(per_class):
        per_class = per_class.clip(0, 2**31 - 1)  # exporters write INT64_MAX for no limit
    most = ctx.array(per_class).reshape(())
    threshold = np.zeros((), np.float32) if iou_threshold is None else ctx.plain(iou_threshold)
    ctx.refuse(~((threshold >= 0) & (threshold <= 1)), "its iou_threshold must be in [0, 1]")
    overlap = lax.stop_gradient(ctx.array(threshold)).reshape(())
    boxes, scores = lax.stop_gradient((boxes, scores))
    eligible = ~jnp.isnan(scores) if score_threshold is None else scores > score_threshold.ravel()

    edges = jnp.asarray(corners(boxes, bool(center_point_box)))
    images, classes, size = scores.shape

    def select(group: Results) -> jax.Array:
        image, scores, eligible = group
        return jnp.hstack(_survivors(edges[:, image], scores, eligible, most, overlap, bound))

    groups = (
        jnp.arange(images * classes) // classes,
        *(x.reshape(-1, size) for x in (scores, eligible)),
    )
    # In step with each other, all classes would take as many turns as the busiest.
    found = ctx.by_platform(
        cpu=partial(lax.map, select, groups), other=partial(jax.vmap(select), groups)
    )
    counts, picks = found[:, 0], found[:, 1:]
    ends, row = counts.cumsum(), jnp.arange(bound)
    group = jnp.minimum(jnp.searchsorted(ends, row, side="right"), len(ends) - 1)
    image, label = jnp.divmod(group, classes)
    index = picks[group, row - ends[group] + counts[group]]
    return _int64(ends[-1]), _int64(_fitted(jnp.stack([image, label, index], 1), ends[-1], bound))


def _survivors(
    edges: jax.Array,
    scores: jax.Array,
    eligible: jax.Array,
    most: jax.Array,
    overlap: jax.Array,
    bound: int,
) -> Results:
    """One class's count and first picks. It counts on past the bound."""
    scores = jnp.where(scores == 0, 0, scores).astype(np.float32)  # top_k tells -0 from 0

    def settle(length: int, state: Results) -> Results:
        """Pick among the best boxes that are left, and then drop what those picks suppress."""
        count, picks, alive = state
        keys = jnp.where(alive, scores, -np.inf)
        # A score of -inf would tie with the boxes that are gone, so such boxes wait until the end.
        keys = jnp.where((keys > -np.inf).any(), keys, jnp.where(alive, np.float32(0), keys))
        keys, best = lax.top_k(keys, jax.core.min_dim(length, scores.size))
        listed, shortlist, order = keys > -np.inf, edges[:, best], jnp.arange(best.size)

        def pick(state: Results) -> Results:
            found, chosen, left = state
            first = jnp.argmax(left)
            left &= jnp.invert(suppressed(shortlist[:, first], shortlist, overlap)) & (
                order != first
            )
            return found + 1, chosen.at[found].set(best[first]), left

        start: Results = jnp.zeros_like(count), jnp.zeros_like(best), listed
        found, chosen, _ = lax.while_loop(lambda s: (count + s[0] < most) & s[2].any(), pick, start)
        picks = picks.at[jnp.where(order < found, count + order, picks.size)].set(
            chosen, mode="drop"
        )
        alive = alive.at[best].set(alive[best] & ~listed) & (count + found < most)

        def drop(index: jax.Array, alive: jax.Array) -> jax.Array:
            return alive & ~jnp.asarray(suppressed(edges[:, chosen[index]], edges, overlap))

        return count + found, picks, lax.fori_loop(0, jnp.where(alive.any(), found, 0), drop, alive)

    def is_worth(fewest: int, state: Results) -> jax.Array:
        count, _, alive = state
        return jnp.minimum(alive.sum(), most - count) > fewest

    places = jax.core.min_dim(bound, scores.size)
    zeros = partial(jnp.zeros_like, eligible, np.int32)
    state: Results = zeros(shape=()), zeros(shape=(places,)), eligible
    for length, fewest in zip(_SHORTLISTS, (*_SHORTLISTS[1:], 0), strict=True):
        state = lax.while_loop(partial(is_worth, fewest), partial(settle, length), state)
    return state[:2]
