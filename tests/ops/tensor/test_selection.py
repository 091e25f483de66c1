"""Operators whose result has as many elements as the values decide."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import onnx2jax
from tests.kit import I64_MAX, bools, check, f32, i64, load, node, rand, strings

SHAPES = array_shapes(min_dims=1, max_dims=3, max_side=4)
FEW_VALUES = arrays(np.float32, SHAPES, elements=st.integers(-1, 2))


@given(FEW_VALUES)
def test_nonzero(x):
    check(node("NonZero", {"x": x}))


@pytest.mark.parametrize(("value", "count"), [(0, 0), (3, 1)])
def test_nonzero_of_a_scalar_has_no_rows(value, count):
    check(node("NonZero", {"x": f32(value)}, case={"oracle": [np.zeros((0, count), np.int64)]}))


@given(FEW_VALUES, st.sampled_from([None, 0, -1]), st.integers(0, 1))
def test_unique(x, axis, ordered):
    check(node("Unique", {"x": x}, outputs="y, i, j, n", axis=axis, sorted=ordered))


@pytest.mark.parametrize("axis", [None, 0])
def test_unique_strings(axis):
    x = strings([["b", "a"], ["a", "c"], ["b", "a"]])
    check(node("Unique", {"x": x}, outputs="y, i, j, n", axis=axis))


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("mask", [[0, 1], [0, 0, 0], [1, 0, 1, 0, 1]])
def test_compress(axis, mask):
    check(node("Compress", {"x": rand(3, 4), "mask": bools(mask)}, axis=axis))


@pytest.mark.parametrize("size", [5, 2000])
def test_compress_with_a_constant_mask_works_under_jit(size):
    check(node("Compress", {"x": rand(size)}, {"mask": rand(size, seed=1) > 0}), jit=True)


@given(st.integers(0, 99), st.sampled_from([0, 2, I64_MAX]), st.integers(0, 1), st.integers(0, 3))
def test_non_max_suppression(seed, most, centered, given_inputs):
    feeds = {"boxes": rand(2, 30, 4, seed=seed), "scores": rand(2, 3, 30, seed=seed).round(1)}
    limits = [("most", i64([most])), ("iou", f32([0.2])), ("least", f32([0.1]))]
    check(node("NonMaxSuppression", feeds, dict(limits[:given_inputs]), center_point_box=centered))


def test_non_max_suppression_refuses_mismatched_shapes():
    case = node("NonMaxSuppression", {"boxes": rand(1, 3, 4), "scores": rand(1, 1, 5)})
    with pytest.raises(onnx2jax.OperatorError, match="batch, classes, boxes"):
        load(case)(case.feeds)
