import numpy as np
import pytest
from hypothesis import given

from tests.kit import INF, NAN, check, f32, i8, make, node, rand
from tests.ops.drawing import check_any_way, draws, values

NUMBERS = ("f4", "f8", "i4", "i8")
BINARY = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Pow"], NUMBERS),
    **dict.fromkeys(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], NUMBERS),
    **dict.fromkeys(["Sum", "Mean"], ("f4",)),
    **dict.fromkeys(["And", "Or", "Xor"], ("?",)),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], ("i1", "u8")),
}


@given(draws)
def test_broadcasting(draw):
    op_type, shape = draw.one(*BINARY), draw.shape()
    dtype = draw.one(*BINARY[op_type])
    a, b = (
        values([draw.one(n, n, 1) for n in shape[draw.int(0, len(shape)) :]], dtype, seed)
        for seed in range(2)
    )
    if op_type in ("Div", "Mod"):
        b[b == 0] = 3
    if op_type == "Pow":
        b = np.asarray(abs(b))
    fmod = (1 if dtype[0] == "f" else draw.flag()) if op_type == "Mod" else None
    check_any_way(draw, node(op_type, {"a": a, "b": b}, fmod=fmod))


UNARY = {
    "rounding": "Abs Neg Sign Floor Ceil Round IsNaN IsInf",
    "powers": "Reciprocal Sqrt Exp Log Erf",
    "circular": "Sin Cos Tan Asin Acos Atan",
    "hyperbolic": "Sinh Cosh Tanh Asinh Acosh Atanh",
    "rectifiers": "Relu LeakyRelu Elu Selu Celu ThresholdedRelu Shrink Softplus",
    "gates": "Sigmoid HardSigmoid HardSwish Softsign Mish Gelu",
}


@pytest.mark.parametrize("family", UNARY)
def test_unary(family):
    op_types = UNARY[family].split()
    x = f32([-30, -2.5, -1, -0.5, -1e-3, 0, 0.3, 0.5, 1, 1.5, 8])
    x = np.append(x, f32([INF, -INF, NAN])) if family == "rounding" else x
    body = "\n".join(f"y{op_type} = {op_type}(x)" for op_type in op_types)
    check(make(21, body, {"x": x}, outputs=", ".join(f"y{op_type}" for op_type in op_types)))


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Gelu", 20, {"approximate": "tanh"}),
        ("Clip", 6, {"min": -0.25}),
        ("Affine", 8, {"alpha": 2.0, "beta": 0.5}),
        ("ScaledTanh", 8, {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", 8, {"alpha": 2.0, "beta": 0.5}),
        ("ImageScaler", 8, {"scale": 0.5, "bias": [1.0, -2.0]}),
        ("Scale", 8, {"scale": 3.0}),
    ],
)
def test_attributes(op_type, opset, attributes):
    check(node(op_type, {"x": rand(1, 2, 3, 4)}, opset=opset, **attributes))


@pytest.mark.parametrize("op_type", ["GeGLU", "SwiGLU"])
def test_gated_units(op_type):
    check(
        node(op_type, {"a": rand(5), "b": rand(5, seed=1)}, opset=29, case={"oracle": "reference"})
    )


@pytest.mark.parametrize(("direction", "want"), [("LEFT", [-10, 0, 0]), ("RIGHT", [-3, -1, 0])])
def test_signed_shifts(direction, want):
    feeds = {"x": i8([-5, -5, 5]), "y": i8([1, 8, -1])}
    check(
        node(
            "BitShift",
            feeds,
            opset=28,
            outputs="z",
            direction=direction,
            case={"oracle": [i8(want)]},
        )
    )


def test_legacy_broadcasting():
    a, b = rand(2, 3, 4), rand(3)
    options = {"oracle": [a + b[:, None]]}
    check(node("Add", {"a": a, "b": b}, opset=6, broadcast=1, axis=1, case=options))
