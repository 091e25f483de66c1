"""Results that the manual lists as differing from onnxruntime's."""

import numpy as np
import pytest

from tests.kit import NAN, check, f32, i32, i64, make


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_resize_of_integers_rounds(dtype):
    """The exact values are 0, 0.75, 2.25, 4.75, 8.25 and 10."""
    x, y = (np.array([[[row]]], dtype) for row in ([0, 3, 10], [0, 1, 2, 5, 8, 10]))
    body = 'y = Resize<mode="linear">(x, , , sizes)'
    check(make(19, body, {"x": x}, {"sizes": i64(y.shape)}, oracle=[y]))


@pytest.mark.parametrize("y", [f32([[NAN, NAN]]), i32([[0, 0]])], ids=["float", "integer"])
def test_mean_over_an_empty_axis(y):
    check(make(13, "y = ReduceMean<axes=[0]>(x)", {"x": y[:0]}, oracle=[y]))
