import jax
import ml_dtypes as ml
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

from tests.kit import INF, NAN, check, f32, f64, i32, i64, load, make, node, strings, u8

FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
SWEEP = f32([0, -0.0, 1e-4, 0.26, 0.75, -1.0625, 2.5, -5, 7.7, 250, 465, -1e5, INF, -INF])


def check_both_paths(x, *types, opset=25, attributes="", **options):
    """Cast through `types`, once on an input and once on a constant, which NumPy folds."""

    def chain(source, target):
        names = [source, *(f"{source}{i}" for i in range(len(types) - 1)), target]
        steps = zip(types, names[:-1], names[1:], strict=True)
        return "\n".join(f"{b} = Cast<to={to}{attributes}>({a})" for to, a, b in steps)

    body = f"{chain('x', 'y')}\n{chain('c', 'z')}"
    check(make(opset, body, {"x": x}, {"c": x}, outputs="y, z", rtol=0, atol=0, **options))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("to", FLOAT8)
def test_float8(to, saturate):
    x = np.append(SWEEP, f32(NAN))
    check_both_paths(x, to, T.FLOAT, attributes=f", saturate={saturate}", oracle="reference")


@pytest.mark.parametrize("name", ["FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2"])
def test_floats_without_infinity_always_saturate(name):
    to = T.DataType.Value(name)
    want = SWEEP.astype(helper.tensor_dtype_to_np_dtype(to)).astype(np.float32)
    check_both_paths(SWEEP, to, T.FLOAT, opset=28, attributes=", saturate=0", oracle=[want] * 2)


def test_float6_inputs_outputs_and_large_weights():
    weight = np.resize(SWEEP, 2000).astype(ml.float6_e2m3fn)
    body = f"a = Cast<to=1>(x)\n b = Cast<to=1>(w)\n s = Sub(a, b)\n y = Cast<to={T.FLOAT6E3M2}>(s)"
    x = weight[::-1]
    want = (f32(x) - f32(weight)).astype(ml.float6_e3m2fn)
    check(make(28, body, {"x": x}, {"w": weight}, oracle=[want]))


@pytest.mark.parametrize(
    ("round_mode", "saturate", "exponents"),
    [
        ("up", 1, [-127, -127, 0, 1, 1, 127, 127, NAN]),
        ("down", 1, [-127, -127, 0, 0, 0, 127, 127, NAN]),
        ("nearest", 0, [NAN, -127, 0, 0, 1, NAN, NAN, NAN]),
    ],
)
def test_e8m0(round_mode, saturate, exponents):
    x = f32([0, 2.0**-127, 1, 1.25, 1.5, 3e38, INF, NAN])
    attributes = f', round_mode="{round_mode}", saturate={saturate}'
    want = f32(np.exp2(f64(exponents)))
    check_both_paths(x, T.FLOAT8E8M0, T.FLOAT, attributes=attributes, oracle=[want] * 2)


@pytest.mark.parametrize(
    ("to", "want"),
    [
        (T.UINT8, u8([254, 0, 44, 0, 0])),
        (T.INT32, i32([-2, 0, 300, -(2**31), -(2**31)])),
        (T.UINT32, np.uint32([2**32 - 2, 0, 300, 3e9, 2**31])),
        (T.INT64, i64([-2, 0, 300, 3e9, -(2**63)])),
        (T.INT4, np.array([-2, 0, 0, 0, 0], ml.int4)),
    ],
)
def test_floats_out_of_an_integer_range(to, want):
    check_both_paths(f32([-2.7, 0.9, 300, 3e9, NAN]), to, oracle=[want] * 2)


@pytest.mark.parametrize("to", [T.INT4, T.UINT4, T.INT2, T.UINT2])
def test_narrow_integers_wrap(to):
    check_both_paths(i32(range(-9, 17)), to, T.FLOAT16, oracle="reference")


@pytest.mark.parametrize(
    "x",
    [
        f32([0.1, 1, -314.15926, 1e-7, 1e20, INF, -INF, NAN]),
        f64([[1 / 3]]),
        i64([-(2**63), 7]),
        np.array(True),
        f32([]),
    ],
)
def test_to_strings(x):
    check_both_paths(x, T.STRING)


@pytest.mark.parametrize(
    ("texts", "to"),
    [
        (["3.14", "1E8", "-1e-5", "+INF", "-inf", "nAn"], T.FLOAT),
        (["1000", "0.3"], T.FLOAT16),
        (["9007199254740993", "-4", "100.5"], T.INT64),
        (["0", "2"], T.BOOL),
    ],
)
def test_from_strings(texts, to):
    check_both_paths(strings(texts), to)


def test_cast_like_a_string():
    check(node("CastLike", {"x": i32([1, -2])}, {"like": strings(["a"])}))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (f32([1.5, -0.0]), np.int32),
        (i64(2**62 + 1), np.complex64),
        (u8([[56, 1]]), ml.float8_e4m3fn),
        (np.array([-1, 3], ml.int4), ml.float4_e2m1fn),
    ],
)
def test_bit_cast(x, dtype):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    check(node("BitCast", {"x": x}, opset=26, to=to, case={"oracle": [x.view(dtype)]}))


def test_bit_cast_sees_64_bits_under_jit():
    body = "d = Cast<to=11>(x)\n b = BitCast<to=7>(d)\n y = Div(b, fraction)"
    model = load(make(26, body, {"x": f32([1])}, {"fraction": i64(2**52)}, outputs="int64[1] y"))
    assert jax.jit(lambda x: model(x))(f32([4]))["y"] == 1023 + 2
