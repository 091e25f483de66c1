import jax
import numpy as np
import onnxruntime
import pytest
from hypothesis import given

from tests.kit import check, expected, f32, i64, load, make, node, ramp, rand, randint
from tests.ops.drawing import channels_last, check_transformed, draws
from tests.versions import is_old


def pool(draw, op_type, dtype="float32", **attributes):
    rank, auto_pad = draw.int(1, 3), draw.one(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    kernel, same = draw.ints(rank, 1, 3), "SAME" in str(auto_pad)
    # With SAME, onnxruntime ignores dilation, and shifts windows that are smaller than the stride.
    dilations = draw.ints(rank, 1, 1 if same else 2)
    sizes = [(k - 1) * d + draw.int(1, 5) for k, d in zip(kernel, dilations, strict=True)]
    shape = (draw.int(1, 2), draw.int(1, 3), *sizes)
    # An old onnxruntime never counts the padding at an axis's end. The reference of that time errs
    # with VALID and with ceil_mode.
    is_wrong = attributes.get("count_include_pad") and auto_pad != "VALID" and is_old(onnxruntime)
    return node(
        op_type,
        {"x": rand(*shape) if dtype == "float32" else randint(*shape, dtype=dtype) // 2},
        opset=22,
        case={"oracle": "reference" if is_wrong else "onnxruntime"},
        auto_pad=auto_pad,
        ceil_mode=0 if auto_pad or is_wrong else draw.flag(),
        dilations=dilations,
        kernel_shape=kernel,
        pads=None if auto_pad else [draw.int(0, k - 1) for k in kernel * 2],
        strides=[draw.int(1, k if same else 3) for k in kernel],
        **attributes,
    )


@given(draws)
def test_max_pool(draw):
    dtype, outputs = draw.one("float32", "int8", "uint8"), draw.one("y", "y, indices")
    check(pool(draw, "MaxPool", dtype, outputs=outputs, storage_order=draw.flag()))


@given(draws)
def test_average_and_lp_pool(draw):
    if draw.int(0, 2):
        check(pool(draw, "AveragePool", count_include_pad=draw.flag()))
    else:
        check(pool(draw, "LpPool", p=draw.int(1, 3)))


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 2, 3, 2, 4)])
def test_global_pool(op_type, shape):
    check(channels_last(node(op_type, {"x": rand(*shape)}), len(shape) > 3))


@pytest.mark.parametrize(("cells", "stride", "dilation"), [(40, 7, 1), (135, 12, 1), (67, 4, 3)])
def test_wide_window(cells, stride, dilation):
    window = {"kernel_shape": [cells], "strides": [stride], "dilations": [dilation]}
    check(node("AveragePool", {"x": rand(1, 2, 290)}, pads=[3, 1], **window))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_transformations(op_type):
    check_transformed(node(op_type, {"x": rand(1, 2, 5)}, kernel_shape=[2], pads=[1, 0]))


def test_max_unpool_inverts_max_pool_of_an_odd_size():
    body = """
        p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i, shape)"""
    check(make(21, body, {"x": rand(2, 2, 5, 5)}, {"shape": i64([2, 2, 5, 5])}))


ROIS = f32([[0.3, 1.2, 15, 11], [4, 4, 4, 4], [-5, -3, 6.5, 30], [9, 8, 2, 3]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "ratio"), [(10, 0), (16, 0), (16, 2)])
def test_roi_align(mode, opset, ratio):
    feeds = {"x": rand(2, 3, 7, 9), "rois": ROIS[:3], "batch": i64([1, 0, 1])}
    case = node(
        "RoiAlign",
        feeds,
        opset=opset,
        case={"atol": 1e-5},
        mode=mode,
        output_height=2,
        output_width=3,
        sampling_ratio=ratio,
        spatial_scale=0.5,
        coordinate_transformation_mode="half_pixel" if opset > 10 else None,
    )
    if (opset, ratio) == (16, 0):
        check_transformed(case)
    else:
        check(case)


def test_roi_align_without_regions():
    check(node("RoiAlign", {"x": rand(1, 2, 4, 4), "rois": rand(0, 4), "batch": i64([])}))


def test_max_roi_pool():
    rois = f32([[index % 2, *roi] for index, roi in enumerate(ROIS)])
    feeds = {"x": rand(2, 3, 7, 9), "rois": rois}
    check(node("MaxRoiPool", feeds, pooled_shape=[3, 2], spatial_scale=0.5))


def first_maxima(x, indices):
    """How often each element is one that onnxruntime's MaxPool names."""
    return np.bincount(indices.ravel(), minlength=x.size).reshape(x.shape)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 7, 6), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ((1, 2, 8, 9), {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
        ((1, 2, 5, 6, 4), {"kernel_shape": [2, 2, 2], "dilations": [2, 1, 2]}),
        ((1, 2, 90), {"kernel_shape": [40], "dilations": [2]}),
    ],
)
def test_max_pool_gives_its_gradient_to_the_first_maximum(shape, attributes):
    x = rand(*shape).round()
    case = node("MaxPool", {"x": x}, outputs="y, indices", **attributes)
    model, (_, indices) = load(case), expected(case)

    def loss(x):
        return ((model(x)["y"] + 2) ** 2).sum() / 2

    # The second result is the Hessian's product with a vector.
    gradient, product = jax.jit(lambda x, t: jax.jvp(jax.grad(loss), (x,), (t,)))(x, ramp(*shape))
    np.testing.assert_allclose(gradient, first_maxima(x, indices) * (x + 2))
    np.testing.assert_allclose(product, first_maxima(x, indices) * ramp(*shape))


def test_padding_never_takes_the_gradient_of_max_pool():
    x = np.full((1, 1, 3), -np.inf, np.float32)
    model = load(node("MaxPool", {"x": x}, kernel_shape=[3], pads=[1, 1]))
    assert jax.grad(lambda x: model(x)["y"].sum())(x).ravel().tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "body",
    [
        "y = GlobalMaxPool(x)",
        "same = MaxPool<kernel_shape=[1, 1]>(x)\ny = GlobalMaxPool(same)",
        "y = MaxRoiPool<pooled_shape=[1, 1]>(x, rois)",
    ],
)
def test_other_max_pools_follow_the_first_maximum_in_row_major_order(body):
    x = f32([[[[0, 0, 1], [1, 0, 1]], [[2, 2, 2], [2, 2, 2]]]])
    model = load(make(17, body, {"x": x}, {"rois": f32([[0, 0, 0, 2, 1]])}))
    gradient = jax.grad(lambda x: model(x)["y"].sum())(x)
    assert gradient.reshape(2, 6).tolist() == [[0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("operator", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        pytest.param({"strides": [300, 300], "ceil_mode": 1}, id="overhang"),
        pytest.param({"pads": [148, 290, 149, 4]}, id="margins"),
        pytest.param({"pads": [298, 297, 297, 298], "dilations": [2, 2]}, id="dilated"),
    ],
)
def test_a_window_far_larger_than_its_image_costs_no_more_than_the_image(operator, attributes):
    case = node(operator, {"x": rand(1, 16, 7, 7)}, kernel_shape=[300, 300], **attributes)
    check(case)
    program = jax.jit(load(case, kernels="xla")).lower(case.feeds).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * case.feeds["x"].nbytes
