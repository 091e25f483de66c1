import pytest
from hypothesis import given

from tests.kit import check, i64, node, rand
from tests.ops.drawing import check_transformed, draws

CLOSE = {"atol": 1e-5}


@given(draws)
def test_grid_sample(draw):
    mode = draw.one("linear", "nearest", "cubic")
    rank = 2 if mode == "cubic" else draw.int(2, 3)
    feeds = {
        "x": rand(2, 2, *draw.ints(rank, 2, 5)),
        "grid": rand(2, *draw.ints(rank, 1, 3), rank) * draw.one(1, 3),
    }
    attributes = {
        "align_corners": draw.flag(),
        "padding_mode": draw.one("zeros", "border", "reflection"),
    }
    check(node("GridSample", feeds, case=CLOSE, mode=mode, **attributes))


def test_grid_sample_is_differentiable_in_the_grid():
    feeds = {"grid": rand(1, 2, 3, 2), "x": rand(1, 2, 4, 5)}
    check_transformed(node("GridSample", feeds, opset=16, inputs="x, grid", mode="bilinear"))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("sizes", [(3, 4), (2, 3, 4)])
def test_affine_grid(sizes, align_corners):
    feeds, consts = {"theta": rand(2, len(sizes), len(sizes) + 1)}, {"size": i64([2, 1, *sizes])}
    check(node("AffineGrid", feeds, consts, align_corners=align_corners))


def test_deformable_convolution():
    feeds = {
        "x": rand(2, 4, 5, 4),
        "w": rand(6, 2, 2, 3),
        "offset": rand(2, 24, 2, 3) * 2,
        "b": rand(6),
        "mask": rand(2, 12, 2, 3),
    }
    attributes = {"dilations": [2, 1], "pads": [1, 0, 0, 1], "strides": [2, 1]}
    check_transformed(node("DeformConv", feeds, case=CLOSE, group=2, offset_group=2, **attributes))
