import pytest
from hypothesis import assume, given

from onnx2jax.errors import OperatorError
from tests.kit import check, node, rand
from tests.ops.drawing import draws

AUTO_PADS = (None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
METHODS = ("auto", "lax", "im2col")
CLOSE = {"atol": 1e-5}


@given(draws)
def test_conv(draw):
    rank, group, auto_pad = draw.int(1, 3), draw.int(1, 3), draw.one(*AUTO_PADS)
    kernel, inputs, outputs = draw.ints(rank, 1, 3), draw.int(1, 2), draw.int(1, 2) * group
    # onnxruntime refuses dilation with SAME.
    dilations = draw.ints(rank, 1, 1 if "SAME" in str(auto_pad) else 2)
    sizes = [(k - 1) * d + draw.int(1, 4) for k, d in zip(kernel, dilations, strict=True)]
    consts = {"w": rand(outputs, inputs, *kernel)} | ({"b": rand(outputs)} if draw.flag() else {})
    case = node(
        "Conv",
        {"x": rand(draw.one(1, 2, 0), inputs * group, *sizes)},
        consts,
        opset=draw.one(9, 11, 22),
        case=CLOSE,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        pads=None if auto_pad else draw.ints(2 * rank, 0, 3),
        strides=draw.ints(rank, 1, 3),
    )
    check(case, conv=draw.one(*METHODS))


@given(draws)
def test_conv_transpose(draw):
    rank, group, auto_pad = draw.int(1, 3), draw.int(1, 2), draw.one(*AUTO_PADS)
    sizes, kernel, strides = (draw.ints(rank, 1, 4) for _ in range(3))
    dilations = draw.ints(rank, 1, draw.int(1, 2))
    extra = [draw.int(0, stride - 1) for stride in strides]
    axes = zip(sizes, strides, kernel, dilations, extra, strict=True)
    full = [(n - 1) * s + (k - 1) * d + 1 + e for n, s, k, d, e in axes]
    shaped = draw.one(False, False, True)
    if "SAME" in str(auto_pad):  # onnxruntime never grows the result to the size that ONNX asks
        assume(all(f >= n * s for f, n, s in zip(full, sizes, strides, strict=True)))
    channels, outputs = draw.int(1, 2) * group, draw.int(1, 2)
    case = node(
        "ConvTranspose",
        {"x": rand(draw.int(1, 2), channels, *sizes)},
        {"w": rand(channels, outputs, *kernel), "b": rand(outputs * group)},
        opset=draw.one(11, 22),
        outputs="float[] y",
        case=CLOSE,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        output_padding=extra,
        output_shape=[draw.int(max(n, f - 3), f) for n, f in zip(sizes, full, strict=True)]
        if shaped
        else None,
        pads=None if auto_pad or shaped else [draw.int(0, (f - 1) // 2) for f in full * 2],
        strides=strides,
    )
    check(case, conv=draw.one(*METHODS))


@pytest.mark.parametrize("method", METHODS)
def test_dilated_same_padding(method):
    options = {"oracle": "reference", **CLOSE}
    feeds = {"x": rand(1, 2, 7, 6), "w": rand(3, 2, 3, 2)}
    check(node("Conv", feeds, case=options, auto_pad="SAME_LOWER", dilations=[2, 3]), conv=method)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_float64(op_type):
    feeds = {"x": rand(1, 2, 5, dtype="f8"), "w": rand(2, 2, 3, dtype="f8")}
    check(node(op_type, feeds, case={"oracle": "reference", "rtol": 1e-12, "atol": 1e-14}))


def test_wrong_channel_count_is_named():
    case = node("Conv", {"x": rand(1, 3, 4)}, {"w": rand(1, 2, 2)}, case={"oracle": []})
    with pytest.raises(OperatorError, match="needs 2 channels, but the input has 3"):
        check(case)


@pytest.mark.parametrize(("cells", "stride"), [(3, 2), (2, 3), (5, 3)])
def test_a_transposed_convolution_spreads_a_nan_no_further_than_its_kernel(cells, stride):
    x = rand(1, 2, 5, 5)
    x[0, 0, 2, 2] = float("nan")
    weight = {"w": rand(2, 3, cells, cells)}
    check(node("ConvTranspose", {"x": x}, weight, strides=[stride, stride]), jit=True)
