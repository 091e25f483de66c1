"""NonMaxSuppression, with as many rows as it selects."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import lowering
from onnx2jax.ops._boxes import check_detections, corners, suppressed

_INPUTS = ("boxes", "scores", "per_class", "iou_threshold", "score_threshold")


@lowering("NonMaxSuppression", since=10, folds=True, host=True, static=_INPUTS)
def non_max_suppression(
    boxes: NDArray,
    scores: NDArray,
    per_class: NDArray | None = None,
    iou_threshold: NDArray | None = None,
    score_threshold: NDArray | None = None,
    *,
    center_point_box: int = 0,
) -> NDArray:
    check_detections(boxes, scores)
    most = 0 if per_class is None else min(max(per_class.item(), 0), scores.shape[2])
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    if not 0 <= overlap <= 1:
        raise ValueError(f"its iou_threshold must be in [0, 1], but it is {overlap}")
    eligible = ~np.isnan(scores) if score_threshold is None else scores > score_threshold.item()
    edges = corners(boxes, bool(center_point_box))
    rows: list[tuple[int, int, int]] = []
    for image, label in np.argwhere(eligible.any(axis=2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = islice(_survivors(edges[image], ranked, overlap), most)
        rows.extend((image, label, index) for index in kept)
    return np.array(rows, np.int64).reshape(-1, 3)


def _survivors(edges: NDArray, ranked: NDArray, overlap: float) -> Iterator[int]:
    while ranked.size:
        best, ranked = ranked[0], ranked[1:]
        yield best
        ranked = ranked[~suppressed(edges[:, best], edges[:, ranked], overlap)]
