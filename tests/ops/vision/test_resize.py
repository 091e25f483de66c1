import pytest
from hypothesis import assume, given

from tests.kit import check, f32, i64, node, ramp, rand
from tests.ops.drawing import channels_last, check_transformed, draws

COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@given(draws)
def test_resize(draw):
    mode, coordinates = draw.one("nearest", "linear", "cubic"), draw.one(*COORDINATES)
    lengths, crops = draw.ints(2, 1, 7), coordinates == "tf_crop_and_resize"
    if draw.flag():
        scales = [draw.one(0.25, 0.5, 0.6, 0.75, 1, 1.5, 1.7, 2, 3) for _ in lengths]
        resized = [int(n * scale) for n, scale in zip(lengths, scales, strict=True)]
        consts = {"scales": f32([1, 1, *scales])}
    else:
        resized = draw.ints(2, 1, 12)
        consts = {"sizes": i64([1, 2, *resized])}
    assume(min(resized) > 0)
    if crops:
        # onnxruntime does not crop an axis that keeps its length.
        assume(all(old != new for old, new in zip(lengths, resized, strict=True)))
        consts["roi"] = f32([0, 0, 0.125, -0.25, 1, 1, 0.75, 1.25])
    case = node(
        "Resize",
        {"x": rand(1, 2, *lengths)},
        consts,
        opset=19,
        inputs=", ".join(["x", *(k if k in consts else '""' for k in ("roi", "scales", "sizes"))]),
        case={"atol": 1e-5},
        antialias=0 if mode == "nearest" else draw.flag(),
        coordinate_transformation_mode=coordinates,
        cubic_coeff_a=draw.one(-0.75, -0.5),
        exclude_outside=draw.flag() if mode == "cubic" else 0,
        extrapolation_value=7.0,
        mode=mode,
        nearest_mode=draw.one(*ROUNDINGS),
    )
    check(channels_last(case, draw.flag()))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op_type", "opset", "scales"),
    [("Upsample", 9, [2, 1.5]), ("Resize", 10, [0.6, 2.5]), ("Resize", 10, [0.5, 0.75])],
)
def test_old_opsets(op_type, opset, scales, mode):
    feeds, consts = {"x": rand(1, 2, 5, 4)}, {"scales": f32([1, 1, *scales])}
    check(node(op_type, feeds, consts, opset=opset, mode=mode))


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    attributes = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    feeds, consts = {"x": rand(1, 2, 4, 6)}, {"sizes": i64([9, 8])}
    check(node("Resize", feeds, consts, inputs="x, , , sizes", **attributes))


@pytest.mark.parametrize("shape", [(5,), (0, 3), (1, 2, 2, 3, 2)])
def test_any_rank_of_integers(shape):
    consts = {"scales": f32([1] * (len(shape) - 1) + [2.5])}
    check(node("Resize", {"x": ramp(*shape, dtype="uint8")}, consts, inputs="x, , scales"))


def test_transformations():
    feeds, consts = {"x": rand(1, 1, 3, 4)}, {"scales": f32([1, 1, 2, 1.5])}
    check_transformed(node("Resize", feeds, consts, inputs="x, , scales", mode="linear"))


def test_aligned_corners_use_the_rounded_length():
    feeds, consts = {"x": ramp(1, 1, 4, 5)}, {"scales": f32([1, 1, 0.6, 1.5])}
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    check(node("Resize", feeds, consts, inputs="x, , scales", **attributes))
