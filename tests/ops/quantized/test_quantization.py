import jax
import ml_dtypes as ml
import numpy as np
import pytest
from onnx import TensorProto as T

import onnx2jax
from tests.kit import check, f16, f32, i8, i32, load, make, node, rand, randint, u8


def scales(*shape, dtype="float32"):
    return (abs(rand(*shape)) / 50 + 0.003).astype(dtype)


def codes(*shape, dtype, seed=0):
    if "float" in np.dtype(dtype).name:
        return (rand(*shape, seed=seed) * 4).astype(dtype)
    return randint(*shape, dtype="int16", seed=seed).astype(dtype)


GRANULARITIES = [
    pytest.param((), {}, id="tensor"),
    pytest.param((5,), {"axis": -2}, id="axis"),
    pytest.param((2, 3, 3), {"axis": 1, "block_size": 2}, id="ragged-blocks"),
]
ROUND_TRIP = "q = QuantizeLinear{0}(x, s, z)\n y = DequantizeLinear{0}(q, s, z)"


@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_quantize_and_dequantize(shape, attributes, dtype):
    consts = {"s": scales(*shape), "z": codes(*shape, dtype=dtype)}
    check(node("QuantizeLinear", {"x": rand(2, 5, 3) * 2}, consts, **attributes))
    check(node("DequantizeLinear", {"x": codes(2, 5, 3, dtype=dtype)}, consts, **attributes))


@pytest.mark.parametrize(
    "dtype",
    [ml.int4, ml.uint2, ml.float8_e4m3fn, ml.float8_e5m2fnuz, ml.float4_e2m1fn, ml.float6_e3m2fn],
)
def test_narrow_types_fused_and_not(dtype):
    consts = {"s": f32([0.001, 0.2, 0.5]), "z": np.zeros(3, dtype)}
    feeds = {"x": rand(4, 3)}
    check(make(28, ROUND_TRIP.format(""), feeds, consts, outputs="q, y", oracle="reference"))


def test_division_is_exact():
    x = (np.arange(250, dtype=np.float32) + 0.5) * 41
    check(node("QuantizeLinear", {"x": x}, {"s": f32(41)}), jit=True)


@pytest.mark.parametrize(
    ("opset", "precision", "want"), [(21, None, 3003), (23, None, 3002), (23, T.FLOAT, 3003)]
)
def test_precision_of_the_division(opset, precision, want):
    feeds, consts = {"x": f16([901])}, {"s": f16(0.3), "z": np.int16(0)}
    case = {"oracle": [np.int16([want])]}
    check(node("QuantizeLinear", feeds, consts, opset=opset, precision=precision, case=case))


def test_scales_of_the_wrong_shape_are_refused():
    case = node("QuantizeLinear", {"x": rand(2, 3)}, {"s": scales(2)})
    with pytest.raises(onnx2jax.OperatorError, match=r"shape \[3\], but have shape \[2\]"):
        load(case)(case.feeds)


@pytest.mark.parametrize(
    ("shape", "attributes"), [((4,), ""), ((3,), "<axis=2>"), ((1, 2, 3, 5), "<block_size=2>")]
)
def test_after_a_convolution(shape, attributes):
    body = "x = Conv(image, w)\n" + ROUND_TRIP.format(attributes)
    consts = {"w": f32([1, 2, -1, 0.5]).reshape(4, 1, 1, 1), "s": scales(*shape)}
    consts["z"] = codes(*shape, dtype="int8")
    check(make(21, body, {"image": rand(1, 1, 3, 5)}, consts, outputs="q, y"))


def test_gradients_pass_straight_through_for_every_reader():
    body = ROUND_TRIP.format("") + "\n again = DequantizeLinear(q, s, z)\n sum = Add(y, again)"
    x = f32([-0.7, 0.0, 0.3, 127.4, 128])
    model = load(make(13, body, {"x": x}, {"s": f32(0.5), "z": u8(0)}, outputs="sum"))
    np.testing.assert_array_equal(jax.grad(lambda x: model(x)["sum"].sum())(x), [0, 2, 2, 2, 0])


def test_fake_quantised_weights_train_and_their_scales_do_not():
    body = ROUND_TRIP.format("") + "\n out = MatMul(a, y)"
    consts = {"x": rand(2, 3), "s": f32([0.1, 0.2, 0.3]), "z": i8([0, 0, 0])}
    a = f32([[2, 5]])
    model = load(make(13, body, {"a": a}, consts, outputs="out"))
    gradients = jax.grad(lambda params: model.apply(params, a)["out"].sum())(model.params)
    assert list(gradients) == ["x"]
    np.testing.assert_allclose(gradients["x"], [[2] * 3, [5] * 3], rtol=1e-6)


@pytest.mark.parametrize("x", [rand(3, 50), abs(rand(7)), -abs(rand(7)), f32([0, 0]), f32(2)])
def test_dynamic_quantize(x):
    check(node("DynamicQuantizeLinear", {"x": x}, outputs="y, scale, zero"))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zeros", "b_zeros", "a_type", "b_type"),
    [
        ((3, 2000), (2000, 4), (), (4,), "uint8", "int8"),
        ((3, 5), (5, 3), (3,), (3,), "int8", "uint8"),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4), "uint8", "uint8"),
        ((5,), (2, 5, 4), (1,), (1,), "int8", "int8"),
        ((2, 3, 5), (5,), (), (), "uint8", "uint8"),
        ((2, 0), (0, 3), (), (), "uint8", "int8"),
    ],
)
def test_integer_products_are_exact(a_shape, b_shape, a_zeros, b_zeros, a_type, b_type):
    a, a_zero = codes(*a_shape, dtype=a_type), codes(*a_zeros, dtype=a_type, seed=1)
    b, b_zero = codes(*b_shape, dtype=b_type, seed=2), codes(*b_zeros, dtype=b_type, seed=3)
    rows = a_zero[:, None] if a_zero.shape == (3,) else a_zero
    case = {"oracle": [(i32(a) - rows) @ (i32(b) - b_zero)]}
    check(
        node(
            "MatMulInteger",
            {"a": a, "az": a_zero},
            {"b": b, "bz": b_zero},
            inputs="a, b, az, bz",
            case=case,
        )
    )


def test_integer_product_without_zero_points():
    check(node("MatMulInteger", {"a": u8([[255, 1]]), "b": u8([[255], [3]])}), jit=True)


@pytest.mark.parametrize("columns", [(), (4,)])
def test_qlinear_mat_mul(columns):
    consts = {"sa": scales(), "za": u8(120), "b": codes(9, 4, dtype="uint8")}
    consts |= {"sb": scales(*columns), "zb": codes(*columns, dtype="uint8", seed=1)}
    consts |= {"sy": f32(0.05), "zy": u8(100)}
    check(node("QLinearMatMul", {"a": codes(2, 3, 9, dtype="uint8")}, consts))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((2, 4, 6, 5), (3, 4, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2]}),
        ((1, 3, 5, 5), (6, 1, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
        ((1, 130, 2, 2, 2), (8, 130, 1, 1, 1), {}),
    ],
)
def test_integer_convolutions(x_shape, w_shape, attributes):
    feeds, w = {"x": codes(*x_shape, dtype="uint8")}, codes(*w_shape, dtype="uint8", seed=1)
    check(node("ConvInteger", feeds, {"w": w, "zx": u8(9), "zw": u8(200)}, **attributes))
    consts = {"sx": scales(), "zx": u8(130), "w": w, "sw": scales(len(w))}
    consts |= {"zw": u8([125] * len(w)), "sy": f32(0.07), "zy": u8(99)}
    consts["b"] = i32(codes(len(w), dtype="int16"))
    check(node("QLinearConv", feeds, consts, **attributes))


@pytest.mark.parametrize(("group", "inputs"), [(2, 2), (4, 1)])
def test_convolution_with_a_zero_point_for_each_channel(group, inputs):
    x, w, zeros = (
        codes(1, 4, 3, 3, dtype="int8"),
        codes(4, inputs, 2, 2, dtype="int8"),
        i8([1, -5, 0, 9]),
    )
    centred = {"x": f32(x) - 3, "w": f32(w) - zeros[:, None, None, None]}
    (want,) = load(node("Conv", centred, group=group))(centred).values()
    consts = {"w": w, "zx": i8(3), "zw": zeros}
    check(node("ConvInteger", {"x": x}, consts, group=group, case={"oracle": [i32(want)]}))
