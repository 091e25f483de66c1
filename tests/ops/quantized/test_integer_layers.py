from itertools import starmap

import jax
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.kit import (
    check,
    expected,
    f32,
    i8,
    i32,
    load,
    make,
    node,
    rand,
    randint,
    u8,
)


def contrib(op_type, feeds, consts, *, inputs=None, outputs="y", atol=1e-5, **attributes):
    """Names in `inputs` that have no value are omitted inputs."""
    consts = {name: value for name, value in consts.items() if value is not None}
    if inputs:
        inputs = ", ".join(x if x in feeds or x in consts else '""' for x in inputs.split())
    operator, case = f"com.microsoft.{op_type}", {"atol": atol}
    built = node(operator, feeds, consts, inputs=inputs, outputs=outputs, case=case)
    for output in built.model.graph.output:
        element = output.type.tensor_type.elem_type or TensorProto.FLOAT
        output.type.CopyFrom(helper.make_tensor_type_proto(element, None))
    built.model.graph.node[0].attribute.extend(starmap(helper.make_attribute, attributes.items()))
    return built


def weights(*shape, dtype, columns=(), seed=0):
    """Codes, scale and zero point. Without VNNI, onnxruntime saturates int8 past 7 bits."""
    codes = randint(*shape, dtype=dtype, seed=seed)
    if dtype == "int8":
        return codes // 2, abs(rand(*columns)) / 200 + f32(1e-3), np.zeros(columns, dtype)
    return codes, abs(rand(*columns)) / 400 + f32(1e-3), np.full(columns, 121, dtype)


def named(prefix, parts):
    names = (prefix, f"{prefix}_scale", f"{prefix}_zero")
    return dict(zip(names, map(np.asarray, parts), strict=True))


VARIANTS = pytest.mark.parametrize(("dtype", "full"), [("int8", False), ("uint8", True)])


@VARIANTS
def test_products_with_float_results(dtype, full):
    consts = named("b", weights(300, 5, dtype=dtype, columns=(5,) * full))
    consts |= {"bias": rand(5), "a_zero": u8(7)} if full else {"b_zero": None}
    inputs = "a b b_scale b_zero bias"
    check(contrib("DynamicQuantizeMatMul", {"a": rand(2, 3, 300)}, consts, inputs=inputs))
    feeds = {"a": randint(2, 3, 300, dtype="uint8"), "a_scale": f32([0.01])}
    inputs = "a b a_scale b_scale a_zero b_zero bias"
    check(contrib("MatMulIntegerToFloat", feeds, consts, inputs=inputs))


def test_a_dynamically_quantised_product_has_the_float_gradient():
    body = """
        codes, scale, zero = DynamicQuantizeLinear(a)
        sums = MatMulInteger(codes, b, zero, b_zero)
        real = Cast<to=1>(sums)
        both = Mul(scale, b_scale)
        y = Mul(real, both)"""
    b, scale, zero = parts = weights(300, 5, dtype="uint8", columns=(5,))
    case = make(13, body, {"a": rand(2, 300)}, named("b", parts))
    check(case)
    model = load(case)
    assert not model.params
    gradient = jax.grad(lambda a: model(a)["y"][0].sum())(case.feeds["a"])
    np.testing.assert_allclose(gradient[0], ((f32(b) - zero) * scale).sum(1), atol=1e-6)


@VARIANTS
@pytest.mark.parametrize("transposed", [0, 1])
def test_q_gemm(dtype, full, transposed):
    consts = named("b", weights(6, 6, dtype=dtype, columns=(6,) * full))
    consts |= {"a_scale": f32(0.013), "a_zero": u8(100)}
    if full:
        consts |= {"c": i32(range(-3000, 3000, 1000)), "y_scale": f32(0.011), "y_zero": u8(120)}
    inputs, outputs = (
        "a a_scale a_zero b b_scale b_zero c y_scale y_zero",
        "uint8 y" if full else "y",
    )
    feeds, flags = {"a": randint(6, 6, dtype="uint8")}, {"transA": full * 1, "transB": transposed}
    check(contrib("QGemm", feeds, consts, inputs=inputs, outputs=outputs, alpha=0.7, **flags))


@pytest.mark.parametrize(
    ("dtype", "extra", "attributes"),
    [
        ("int8", {}, {"scale": 0.3}),
        ("uint8", {"mask": i32([3, 1])}, {}),
        ("uint8", {"mask": i32([[1, 0, 1], [1, 1, 0]])}, {"unidirectional": 1}),
        ("int8", {"past": rand(2, 2, 2, 5, 4)}, {"unidirectional": 1}),
    ],
)
def test_q_attention(dtype, extra, attributes):
    consts = named("w", weights(8, 24, dtype=dtype, columns=(24,) * (dtype == "int8")))
    consts |= {"bias": rand(24), "x_scale": f32(0.02), "x_zero": u8(128)}
    feeds = {"x": randint(2, 3, 8, dtype="uint8"), **extra}
    inputs = "x w bias x_scale w_scale mask x_zero w_zero past"
    outputs = "y, present" if "past" in extra else "y"
    check(
        contrib(
            "QAttention", feeds, consts, inputs=inputs, outputs=outputs, num_heads=2, **attributes
        )
    )


@VARIANTS
def test_dynamic_quantize_lstm(dtype, full):
    count = 1 + full
    columns = (count, 16) if full else (count,)
    consts = named("w", weights(count, 5, 16, dtype=dtype, columns=columns))
    consts |= named("r", weights(count, 4, 16, dtype=dtype, columns=columns, seed=1))
    if full:
        consts |= {
            "b": rand(2, 32),
            "h": rand(2, 3, 4),
            "c": rand(2, 3, 4, seed=1),
            "p": rand(2, 12),
        }
    attributes = {"direction": "bidirectional" if full else "forward", "hidden_size": 4}
    attributes["inputs"] = "x w r b lengths h c p w_scale w_zero r_scale r_zero"
    feeds = {"x": rand(6, 3, 5)}
    check(contrib("DynamicQuantizeLSTM", feeds, consts, outputs="y, y_h, y_c", **attributes))


@pytest.mark.parametrize("fill", [1e4, np.nan])
def test_dynamic_quantize_lstm_takes_no_scale_from_padding(fill):
    consts = named("w", weights(2, 5, 16, dtype="int8", columns=(2,)))
    consts |= named("r", weights(2, 4, 16, dtype="int8", columns=(2,), seed=1))
    lengths = np.int32([5, 1, 3])
    is_live = (np.arange(6)[:, None] < lengths)[..., None]
    case = contrib(
        "DynamicQuantizeLSTM", {"x": rand(6, 3, 5) * is_live}, consts | {"lengths": lengths},
        inputs="x w r b lengths h c p w_scale w_zero r_scale r_zero", outputs="y, y_h, y_c",
        direction="bidirectional", hidden_size=4,
    )  # fmt: skip
    model, x = load(case), case.feeds["x"]
    got = model(np.where(is_live, x, f32(fill)))["y"]
    np.testing.assert_array_equal(got, model(x)["y"])
    np.testing.assert_allclose(got, expected(case)[0], atol=0.01)  # a step of the state's grid


def tensor(name, *shape, dtype, seed=0):
    zero = np.array(120 if dtype == "uint8" else -7 + seed, dtype)
    return named(name, (randint(*shape, dtype=dtype, seed=seed), f32(0.0237 + seed / 97), zero))


def check_qlinear(op_type, values, dtype, *, inputs=None, scale=0.03171, **attributes):
    values = values | {"y_scale": f32(scale), "y_zero": np.array(3, dtype)}
    feeds = {"a": values.pop("a")}
    check(contrib(op_type, feeds, values, inputs=inputs, outputs=f"{dtype} y", **attributes))


@pytest.mark.parametrize(
    ("op_type", "dtype", "attributes"),
    [
        ("QLinearSigmoid", "uint8", {"scale": 0.0041}),
        ("QLinearLeakyRelu", "int8", {"alpha": 0.2}),
        ("QLinearSoftmax", "uint8", {"opset": 13, "axis": 1, "scale": 1 / 256}),
        ("QLinearSoftmax", "int8", {"opset": 11, "axis": 2, "scale": 1 / 256}),
        ("QLinearGlobalAveragePool", "int8", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", "uint8", {"channels_last": 1}),
        ("QLinearAveragePool", "int8", {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]}),
        ("QLinearAveragePool", "uint8", {"kernel_shape": [2, 2], "channels_last": 1}),
    ],
)
def test_qlinear_unary(op_type, dtype, attributes):
    check_qlinear(op_type, tensor("a", 2, 3, 4, 5, dtype=dtype), dtype, **attributes)


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", "y_zero"), ("int8", "")])
def test_qlinear_binary(op_type, dtype, zero):
    values = tensor("a", 2, 3, 4, dtype=dtype) | tensor("b", 3, 1, dtype=dtype, seed=1)
    check_qlinear(
        op_type, values, dtype, inputs=f"a a_scale a_zero b b_scale b_zero y_scale {zero}"
    )


def test_qlinear_where_and_concat():
    values = tensor("a", 3, 4, dtype="int8") | tensor("b", 3, 4, dtype="int8", seed=1)
    both = "a a_scale a_zero b b_scale b_zero"
    check_qlinear("QLinearConcat", values, "int8", inputs=f"y_scale y_zero {both}", axis=-1)
    values["condition"] = rand(4) > 0
    check_qlinear("QLinearWhere", values, "int8", inputs=f"condition {both} y_scale y_zero")


def test_qlinear_reduce_mean():
    consts = {"scale": f32(0.5), "zero": i8(1), "y_scale": f32(0.25), "y_zero": i8(-2)}
    case = contrib("QLinearReduceMean", {"x": i8([[1, 4], [9, 11]])}, consts, axes=[1], keepdims=0)
    case.oracle = [i8([1, 16])]  # onnxruntime has no kernel
    check(case)


def test_channels_last_convolution():
    values = tensor("a", 1, 5, 5, 3, dtype="uint8") | named("w", weights(4, 3, 2, 2, dtype="uint8"))
    check_qlinear("QLinearConv", values, "uint8", channels_last=1)


def test_quantize_and_dequantize():
    consts = {"scale": f32([0.01, 0.02, 0.03]), "zero": np.int16([5, -300, 0])}
    check(contrib("QuantizeLinear", {"x": rand(3, 2)}, consts, outputs="int16 y", axis=0))
    check(contrib("DequantizeLinear", {"x": randint(2, 3, dtype="int16")}, consts, axis=1))


@pytest.mark.parametrize("rows", [1, 3, 4])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((4,), ()), ((1, 4), (1,)), ((), "rows"), ("rows", (4,)), ((4,), "rows")],
)
def test_scales_of_a_fused_product_come_in_either_order(a_shape, b_shape, rows):
    a_scale, b_scale = (
        f32(rand(*((rows, 1) if shape == "rows" else shape), seed=seed))
        for seed, shape in enumerate((a_shape, b_shape))
    )
    feeds = {"a": randint(rows, 8, dtype="uint8") // 16}
    consts = {"b": randint(8, 4, dtype="uint8") // 16, "a_scale": a_scale, "b_scale": b_scale}
    check(contrib("MatMulIntegerToFloat", feeds, consts))


@pytest.mark.parametrize("given", [{"y_scale": f32(0.5)}, {"y_zero": u8(120)}], ids=list)
def test_q_gemm_with_half_of_its_output_quantisation(given):
    consts = named("b", weights(6, 6, dtype="uint8"))
    consts |= {"a_scale": f32(0.93), "a_zero": u8(100), **given}
    inputs = f"a a_scale a_zero b b_scale b_zero c y_scale{' y_zero' * ('y_zero' in given)}"
    feeds, outputs = {"a": randint(3, 6, dtype="uint8")}, "uint8 y" if "y_zero" in given else "y"
    case = contrib("QGemm", feeds, consts, inputs=inputs, outputs=outputs)
    if "y_zero" in given:  # onnxruntime's kernel assumes that a scale comes with it
        consts["y_scale"] = f32(1)
        case.oracle = expected(contrib("QGemm", feeds, consts, inputs=inputs, outputs=outputs))
    check(case)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("product", "tail", "output"),
    [
        ("MatMulInteger(c, w)", (), "int32"),
        ("MatMulInteger(c, w, z, z)", (), "int32"),
        ("QLinearMatMul(c, s, z, w, s, z, wide, z)", (), None),
        ("com.microsoft.QGemm(c, s, z, w, s, z)", (), "float"),
        ("com.microsoft.MatMulIntegerToFloat(c, w, s, s)", (), "float"),
        ("ConvInteger(c, kernel)", (1, 1), "int32"),
        ("QLinearConv(c, s, z, kernel, s, z, wide, z)", (1, 1), None),
    ],
)
def test_product_of_one_row_that_another_node_makes(product, tail, output, dtype):
    """XLA's compiler crashes if it fuses the two."""
    consts = {"w": randint(5, 12, dtype=dtype), "kernel": randint(12, 5, 1, 1, dtype=dtype)}
    consts |= {
        "s": f32(0.1),
        "wide": f32(21.37),
        "z": np.array(0 if dtype == "int8" else 128, dtype),
    }
    feeds = {name: randint(1, n, *tail, dtype=dtype) // 2 for name, n in (("x", 3), ("h", 2))}
    outputs = f"{output or dtype}[{', '.join(map(str, (1, 12, *tail)))}] y"
    case = make(17, f"c = Concat<axis=1>(x, h)\n y = {product}", feeds, consts, outputs=outputs)
    if product.startswith("ConvInteger"):
        case.oracle = "reference"
    check(case, jit=True)


@pytest.mark.parametrize(("dtype", "segments"), [("uint8", True), ("int8", False)])
def test_quantised_embedding_layer(dtype, segments):
    shapes = {"word": (9, 8), "place": (5, 8), "segment": (2, 8), "gamma": (8,), "beta": (8,)}
    feeds = {"ids": i32([[1, 8, 0], [2, 2, 4]]), "parts": i32([[0, 0, 1], [0, 1, 1]])}
    consts = {"mask": i32([[1, 1, 1], [1, 0, 0]])}
    for seed, (name, shape) in enumerate(shapes.items()):
        if segments or name != "segment":
            codes = randint(*shape, dtype=dtype, seed=seed)
            consts |= named(name, (codes, f32(0.01 * (seed + 1)), np.array(seed + 3, dtype)))
    if not segments:
        del feeds["parts"], consts["mask"]
    scales = [f"{name}_{part}" for part in ("scale", "zero") for name in shapes]
    inputs = " ".join(["ids parts", *shapes, "mask", *scales])
    options = {"inputs": inputs, "outputs": "y, int32 lengths"}
    check(contrib("QEmbedLayerNormalization", feeds, consts, **options), jit=True)
