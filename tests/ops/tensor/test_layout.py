"""Operators that move elements without computing: Pad, Slice, Split and their relatives."""

import pytest
from hypothesis import given

from onnx2jax.errors import OperatorError
from tests.kit import I64_MAX, I64_MIN, check, f32, i32, i64, load, node, rand, strings
from tests.ops.drawing import channels_last, check_any_way, check_transformed, draws, values


@given(draws)
def test_pad(draw):
    mode = draw.one("constant", "reflect", "edge", "wrap")
    shape, dtype = draw.shape(1, empty=mode == "constant"), draw.one("f4", "f4", "f8", "i8", "u1")
    axes, starts, ends = draw.axes(len(shape), 1), [], []
    for size in (shape[axis] for axis in axes):
        crops = [draw.int(0, max(size - 1, 0) // 2) * draw.flag() for _ in range(2)]
        most = {"reflect": size - sum(crops) - 1, "wrap": size - sum(crops)}.get(mode, 3)
        for pads, crop in zip((starts, ends), crops, strict=True):
            pads.append(-crop or draw.int(0, most))
    consts = {"pads": i64(starts + ends), "value": values((), dtype), "axes": i64(axes)}
    check_any_way(draw, node("Pad", {"x": values(shape, dtype)}, consts, mode=mode))


@given(draws)
def test_slice(draw):
    shape = draw.shape(1)
    axes = draw.axes(len(shape), 1)
    steps = [draw.one(1, 1, 2, -1, -3, I64_MAX) for _ in axes]
    starts = [draw.one(*range(-6, 7), I64_MAX, I64_MIN) for _ in axes]
    # Going backwards, onnxruntime takes the largest end to mean the first element.
    ends = [draw.one(*range(-6, 7), I64_MAX if step > 0 else I64_MIN) for step in steps]
    consts = {"starts": i64(starts), "ends": i64(ends), "axes": i64(axes), "steps": i64(steps)}
    x = values(shape, draw.one("f4", "f4", "i8", "?", "O"))
    check_any_way(draw, node("Slice", {"x": x}, consts, opset=draw.one(11, 13)))


CASES = {
    "pad-strings": lambda: node(
        "Pad",
        {"x": strings(["a"])},
        {"pads": i64([1, 2])},
        case={"oracle": [strings(["", "a", "", ""])]},
    ),
    "pad-reflect-repeats": lambda: node(
        "Pad",
        {"x": f32([1, 2, 3])},
        {"pads": i64([5, 0])},
        mode="reflect",
        case={"oracle": [f32([2, 1, 2, 3, 2, 1, 2, 3])]},
    ),
    "pad-run-time-pads": lambda: node("Pad", {"x": rand(2, 3), "pads": i64([1, 0, 0, 2])}),
    "center-crop-pad": lambda: node(
        "CenterCropPad", {"x": rand(2, 7, 4)}, {"shape": i64([7, 4])}, axes=[-1, 1]
    ),
    "concat-empty": lambda: node("Concat", {"a": rand(1, 2, 3), "b": rand(1, 0, 3)}, axis=-2),
    "split-uneven": lambda: node(
        "Split", {"x": rand(1, 5, 2)}, outputs="a, b", axis=1, num_outputs=2
    ),
    "split-attribute": lambda: node(
        "Split", {"x": rand(3)}, opset=11, outputs="a, b", split=[0, 3]
    ),
    "tile": lambda: node("Tile", {"x": rand(2, 1)}, {"repeats": i64([0, 3])}),
    "expand": lambda: node("Expand", {"x": rand(3, 1)}, {"shape": i64([2, 1, 4])}),
    "flatten-scalar": lambda: node("Flatten", {"x": f32(1)}, axis=0),
    "squeeze-all": lambda: node("Squeeze", {"x": rand(1, 2, 1)}),
    "unsqueeze": lambda: node("Unsqueeze", {"x": rand(2, 3)}, {"axes": i64([-1, 0])}),
    "depth-to-space": lambda: node("DepthToSpace", {"x": rand(2, 8, 2, 3)}, blocksize=2),
    "pixel-shuffle": lambda: node(
        "DepthToSpace", {"x": rand(1, 18, 2, 1)}, blocksize=3, mode="CRD"
    ),
    "space-to-depth": lambda: node("SpaceToDepth", {"x": rand(2, 3, 4, 6)}, blocksize=2),
    "col2im": lambda: node(
        "Col2Im",
        {"x": rand(2, 12, 9)},
        {"image": i64([5, 6]), "block": i64([2, 3])},
        dilations=[1, 2],
        pads=[1, 1, 0, 0],
        strides=[2, 1],
    ),
    "reverse-sequence": lambda: node(
        "ReverseSequence", {"x": rand(3, 4, 2), "n": i64([4, 0, 2])}, batch_axis=0, time_axis=1
    ),
    "trilu": lambda: node("Trilu", {"x": rand(2, 3, 4), "k": i64(-1)}, upper=0),
    "trilu-bool": lambda: node("Trilu", {"x": values((3, 3), "?")}),
    "eye-like": lambda: node("EyeLike", {"x": rand(3, 4)}, dtype=7, k=-1),
    "one-hot": lambda: node(
        "OneHot", {"i": i64([[0, -1], [3, -4]])}, {"depth": i64(3), "v": f32([2, 5])}, axis=1
    ),
    "one-hot-strings": lambda: node(
        "OneHot", {"i": i64([1, 0])}, {"depth": i64([2]), "v": strings(["off", "on"])}
    ),
    "withdrawn-crop": lambda: node("Crop", {"x": rand(1, 2, 5, 6)}, opset=8, border=[1, 2, 0, 1]),
    "withdrawn-slice": lambda: node(
        "DynamicSlice", {"x": rand(4, 3), "starts": i32([1]), "ends": i32([-1])}, opset=9
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(channels_last(CASES[name]()))


@pytest.mark.parametrize("name", ["center-crop-pad", "col2im", "reverse-sequence", "trilu"])
def test_transformations(name):
    check_transformed(CASES[name]())


def test_pad_cannot_remove_more_than_there_is():
    case = node("Pad", {"x": rand(3), "pads": i64([-2, -2])})
    with pytest.raises(OperatorError, match="remove more than 3"):
        load(case)(case.feeds)
