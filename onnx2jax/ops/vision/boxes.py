"""The geometry of non-maximum suppression, for NumPy and JAX arrays alike."""

from onnx2jax.lowering import Array, namespace


def check_detections(boxes: Array, scores: Array) -> None:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("boxes must be (batch, boxes, 4), and scores (batch, classes, boxes)")


def corners(boxes: Array, centered: bool) -> Array:
    """Boxes of shape (..., 4) as (4, ...): the two low coordinates, then the two high."""
    xp = namespace(boxes)
    columns = boxes.transpose(-1, *range(boxes.ndim - 1)).copy()  # so that each is contiguous
    first, second = columns[:2], columns[2:]
    if centered:
        return xp.concatenate([first - second / 2, first + second / 2])
    return xp.concatenate([xp.minimum(first, second), xp.maximum(first, second)])


def suppressed(box: Array, others: Array, iou_threshold: Array | float) -> Array:
    """Where two arrays of corners, broadcast together, overlap by more than the threshold."""
    xp = namespace(box, others)
    height, width = (
        xp.minimum(box[axis + 2], others[axis + 2]) - xp.maximum(box[axis], others[axis])
        for axis in (0, 1)
    )
    shared = height * width
    union = _area(box) + _area(others) - shared
    return (height > 0) & (width > 0) & (shared / union > iou_threshold)


def _area(box: Array) -> Array:
    return (box[2] - box[0]) * (box[3] - box[1])
