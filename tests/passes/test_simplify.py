"""What exporters spell out becomes one node, and what only looks like it stays."""

import numpy as np
import pytest

from tests.kit import I64_MAX, check, f16, f32, i64, load, make, operators, optimized, rand

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root2": 1.4142135, "eps": 1e-3}
NUMBERS |= {"inverse": 0.70710677, "gain": 0.7978846, "cubic": 0.044715, "alpha": 1.702}
CONSTANTS = {name: f32(value) for name, value in NUMBERS.items()} | {
    "zero": f32(0),
    "g": rand(4),
    "b": rand(4, seed=1),
    "cos": rand(3, 4, seed=2),
    "sin": rand(3, 4, seed=3),
    **{
        name: i64([n])
        for name, n in {"i0": 0, "i1": 1, "i2": 2, "last": -1, "end": I64_MAX}.items()
    },
}
CENTRED = (
    "m = ReduceMean<axes=[{0}]>(x); d = Sub(x, m); p = Pow(d, two); v = ReduceMean<axes=[{0}]>(p)"
)
LAYER_NORM = CENTRED + "; e = Add(v, eps); s = Sqrt(e); {1} = Div(d, s)"
ROOT = "v = ReduceMean<axes=[-1]>(p); e = Add(eps, v); s = Sqrt(e)"
TANH = "h = Tanh(u); p = Add(h, one); q = Mul(x, half); y = Mul(q, p)"
ROTARY = """l = Slice(x, {0}, i2, {1}); r = Slice(x, i2, end, {1}); n = Neg(r)
    t = Concat<axis={2}>(n, l); a = Mul(x, cos); c = Mul(t, sin); y = Add(a, c)"""

SPELLED = {
    "gelu": (
        "Gelu",
        "d = Div(x, root2); e = Erf(d); p = Add(e, one); m = Mul(x, p); y = Mul(m, half)",
    ),
    "gelu-dynamo": (
        "Gelu",
        "d = Mul(inverse, x); e = Erf(d); p = Add(one, e); m = Mul(half, p); y = Mul(x, m)",
    ),
    "gelu-tanh": (
        "Gelu",
        f"c = Pow(x, three); k = Mul(c, cubic); s = Add(x, k); u = Mul(s, gain); {TANH}",
    ),
    "gelu-fast": (
        "Gelu",
        f"a = Mul(cubic, x); c = Mul(a, x); s = Add(one, c); k = Mul(x, gain); "
        f"u = Mul(k, s); {TANH}",
    ),
    "silu": ("Swish", "s = Sigmoid(x); y = Mul(s, x)"),
    "quick-gelu": ("Swish", "a = Mul(x, alpha); s = Sigmoid(a); y = Mul(x, s)"),
    "hard-swish": (
        "onnx2jax.HardSwish",
        "a = Add(x, three); c = Clip(a, zero, six); m = Mul(x, c); y = Div(m, six)",
    ),
    "layer-norm": (
        "LayerNormalization",
        LAYER_NORM.format(-1, "n") + "; k = Mul(n, g); y = Add(k, b)",
    ),
    "layer-norm-bare": ("LayerNormalization", LAYER_NORM.format(2, "y")),
    "rms-norm": (
        "RMSNormalization",
        f"f = Cast<to=1>(x); p = Pow(f, two); {ROOT}; r = Div(one, s); "
        "n = Mul(x, r); y = Mul(g, n)",
    ),
    "rms-norm-bare": (
        "RMSNormalization",
        f"p = Mul(x, x); {ROOT}; r = Reciprocal(s); y = Mul(r, x)",
    ),
    "rotary": ("onnx2jax.Rotary", ROTARY.format("i0", "last", 2)),
}
LOOKALIKES = {
    "divisor": "d = Div(x, two); e = Erf(d); p = Add(e, one); m = Mul(x, p); y = Mul(m, half)",
    "other-gate": "n = Neg(x); s = Sigmoid(n); y = Mul(s, x)",
    "norm-over-rows": LAYER_NORM.format(1, "y"),
    "norm-with-trained-epsilon": LAYER_NORM.format(-1, "y").replace("Add(v, eps)", "Add(v, cos)"),
    "rotary-of-rows": ROTARY.format("i0", "i1", 1),
}


def spelled(body):
    return make(17, body.replace(";", "\n"), {"x": rand(2, 3, 4) * 4}, CONSTANTS, atol=1e-5)


@pytest.mark.parametrize("name", SPELLED)
def test_a_spelled_operator_becomes_one_node(name):
    operator, body = SPELLED[name]
    case = spelled(body)
    assert operators(load(case)) == [operator]
    check(case)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays(name):
    case = spelled(LOOKALIKES[name])
    assert operators(load(case)) == [node.op_type for node in case.model.graph.node]
    check(case)


def test_a_norm_keeps_its_params():
    case = spelled(SPELLED["layer-norm"][1])
    model = load(case)
    plain = (model(case.feeds)["y"] - CONSTANTS["b"]) / CONSTANTS["g"]
    tuned = model.apply({"g": f32([2] * 4), "b": f32([1] * 4)}, case.feeds)["y"]
    np.testing.assert_allclose(tuned, 2 * plain + 1, atol=1e-4)


def test_an_overridden_default_is_no_number():
    case = spelled(SPELLED["gelu"][1])
    case.model.graph.input.add().CopyFrom(
        make(17, "y = Neg(half)", {"half": f32(0)}).model.graph.input[0]
    )
    model = load(case)
    assert [node.op_type for node in optimized(model).graph.nodes] == ["Gelu"]
    doubled = model(**case.feeds, half=f32(1))["y"]
    np.testing.assert_allclose(doubled, 2 * model(case.feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        f"r = Relu(x); t = Mul(r, r); p = Mul(t, t); {ROOT}; y = Div(t, s)",
        "t = Mul(x, x); " + LAYER_NORM.format(-1, "y").replace("(x", "(t"),
        "k = Transpose(x); p = MatMul(x, k); n = ReduceSumSquare<axes=[-1]>(x); d = Div(p, n); "
        "w = Softmax(d); y = MatMul(w, x)",
    ],
)
def test_float16_squares_reach_a_recognised_node_in_float32(body):
    feeds, constants = {"x": f16(rand(2, 4) * 600)}, {"eps": f16(1e-3), "two": f16(2)}
    case = make(17, body.replace(";", "\n"), feeds, constants, rtol=2e-3, atol=2e-3)
    assert {"RMSNormalization", "LayerNormalization", "onnx2jax.Attention"} & {
        *operators(load(case))
    }
    check(case)
