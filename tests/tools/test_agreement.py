import numpy as np
import pytest

from onnx2jax.tools.comparison.agreement import Tolerance, compare
from tests.kit import INF, NAN, f16, f32, i64, strings


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        (f32([NAN, INF, -INF]), f32([NAN, INF, -INF]), None),
        (f32([1, NAN]), f32([1, 2]), "1 of 2 elements differ; at [1] it is nan, not 2.0"),
        (f32([3e38]), f32([INF]), "it is 3e+38, not inf"),
        (f32(1), f32(2), "at [] it is 1.0, not 2.0"),
        (f32([]), f32([]), None),
        (f32([1e-5]), f32([2e-5]), "1 of 1"),
        (f32([4e-8]), f32([9e-8]), None),
        (f32([640, 0.5, 0.1]), f32([640, 0.5, 0.11]), "at [2]"),
        (f32([1e4, 1e4, 0.01]), f32([1e4, 1e4, 0]), None),
        (f16([1.003]), f16([1]), None),
        (i64([2**62 + 1]), i64([2**62]), "1 of 1"),
        (i64([1]), f32([1]), "it is int64, not float32"),
        (f32([[1]]), f32([1]), "shape (1, 1), not a tensor of shape (1,)"),
        (strings(["a", "b"]), strings(["a", "c"]), "it is 'b', not 'c'"),
        ([f32([1])], [f32([1])] * 2, "a sequence of 1, not a sequence of 2"),
        ([{"a": 1.0}], [{"a": 2.0}], "in item 0, 1 of 1"),
        ({"a": 1.0}, {"b": 1.0}, "lacks the key 'b'"),
        (None, np.zeros(0), "an empty optional"),
    ],
)
def test_what_counts_as_a_difference(ours, theirs, difference):
    found = compare(ours, theirs, Tolerance()).difference
    assert found is None if difference is None else difference in found
