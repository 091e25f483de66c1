"""Values that a padded program could mishandle where the exact one does not."""

import jax
import numpy as np
import pytest

from onnx2jax import OperatorError
from tests.kit import f32, i64, load, make


def both(case, **buckets):
    return load(case, buckets=buckets), load(case, shapes="exact")


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_resize_spreads_no_further_what_is_not_finite(antialias, poison):
    body = f'y = Resize<mode="linear", antialias={antialias}>(x, , , sizes)'
    case = make(19, body, {"x": f32([1] * 10)}, {"sizes": i64([6])}, dims={"x": ["n"]})
    padded, exact = both(case, n=[16])
    for width, place in [(10, 0), (6, 3)]:
        x = np.arange(width, dtype=np.float32)
        x[place] = poison
        np.testing.assert_allclose(padded(x)["y"], exact(x)["y"], 1e-6)


def test_clip_refuses_an_empty_bound():
    feeds = {"x": f32([1]), "low": f32([0])}
    padded, _ = both(make(13, "y = Clip(x, low)", feeds, dims={"low": ["n"]}), n=[4])
    with pytest.raises(OperatorError):
        padded(f32([1]), f32([]))


def test_one_hot_of_nan_is_cold():
    body = "depth = Size(row)\n y = OneHot(x, depth, values)"
    feeds = {"x": f32([np.nan, 1]), "row": f32([0, 0, 0])}
    padded, _ = both(make(11, body, feeds, {"values": f32([0, 1])}, dims={"row": ["n"]}), n=[4])
    np.testing.assert_array_equal(padded(feeds)["y"], [[0, 0, 0], [0, 1, 0]])


def test_the_padding_does_not_trip_the_check_for_nan():
    padded, _ = both(make(17, "y = Div(x, x)", {"x": f32([1, 2])}, dims={"x": ["n"]}), n=[8])
    with jax.debug_nans(True):
        np.testing.assert_array_equal(padded(f32([1, 2, 3]))["y"], [1, 1, 1])
        with pytest.raises(FloatingPointError):
            padded(f32([1, 0, 3]))
