"""Spelled-out float16 norms, on values whose squares float16 cannot hold."""

import jax
import numpy as np
import pytest

from tests.kit import check, f16, f32, i64, load, make, rand, run_reference

ROOT = "e = Add(v, eps); s = Sqrt(e); y = Div(x, s)"
NORMS = {
    "power": f"p = Pow(x, two); v = ReduceMean<axes=[-1]>(p); {ROOT}",
    "product": f"p = Mul(x, x); v = ReduceSum(p, last); {ROOT}",
    "sum of squares": f"v = ReduceSumSquare<axes=[-1]>(x); {ROOT}",
    "squared length": f"n = ReduceL2<axes=[-1]>(x); v = Mul(n, n); {ROOT}",
    "length": "k = Mul(x, many); s = ReduceL2<axes=[-1]>(k); y = Div(k, s)",
    "one operator": "y = LpNormalization(x)",
    "moments": "p = Mul(x, x); a = ReduceMean<axes=[-1]>(p); m = ReduceMean<axes=[-1]>(x); "
    f"q = Mul(m, m); v = Sub(a, q); {ROOT}",
    "reciprocal": "p = Pow(x, two); v = ReduceMean<axes=[-1]>(p); s = Sqrt(v); r = Reciprocal(s); "
    "y = Mul(x, r)",
    "groups": "p = Pow(x, two); g = Reshape(p, groups); m = ReduceMean<axes=[1, 2]>(g); "
    f"v = Flatten(m); {ROOT}",
    "pooled": "p = Mul(x, x); u = Unsqueeze(p, middle); m = GlobalAveragePool(u); "
    f"v = Flatten(m); {ROOT}",
    "radius": "a, b = Split<axis=1>(x); p = Mul(a, a); q = Mul(b, b); v = Add(p, q); y = Sqrt(v)",
    "cosine": "z = Abs(x); p = Mul(x, z); d = ReduceSum(p, last); a = ReduceL2<axes=[-1]>(x); "
    "b = ReduceL2<axes=[-1]>(z); n = Mul(a, b); y = Div(d, n)",
    "cosine matrix": "z = Abs(x); t = Transpose(z); d = MatMul(x, t); a = ReduceL2<axes=[-1]>(x); "
    "b = ReduceL2<axes=[0]>(t); n = Mul(a, b); y = Div(d, n)",
    "gram": "t = Transpose(x); g = MatMul(x, t); y = Div(g, many)",
    "einsum": 'v = Einsum<equation="ij,ij->i">(x, x); y = Sqrt(v)',
    "weight": "p = Pow(w, two); v = ReduceSum(p, last); s = Sqrt(v); n = Div(w, s); y = Mul(x, n)",
    "branch": "a = ReduceMax<keepdims=0>(x); c = Greater(a, two); y = If(c) <"
    "then_branch = t () => (r) { p = Mul(x, x); v = ReduceSum(p, last); s = Sqrt(v); "
    "r = Div(x, s) }, else_branch = f () => (n) { n = Neg(x) }>",
}


def outliers():
    x = rand(2, 16)
    x[:, 3:5] = 700, 600
    return f16(x)


def norm(lines, dtype="float16"):
    floats = {"two": f16(2), "eps": f16(1e-4), "many": f16(80), "w": outliers()}
    consts = {name: x.astype(dtype) for name, x in floats.items()}
    consts |= {"last": i64([-1]), "middle": i64([1]), "groups": i64([2, 4, 4])}
    feeds = {"x": outliers().astype(dtype)}
    return make(13, lines.replace("; ", "\n"), feeds, consts, rtol=3e-3, atol=1e-3)


@pytest.mark.parametrize("name", NORMS)
def test_norm_gives_the_float32_result_rounded(name):
    case = norm(NORMS[name])
    case.oracle = [f16(y) for y in run_reference(norm(NORMS[name], "float32"))]
    assert np.isfinite(case.oracle[0]).all()
    check(case, jit=True)


def test_casts_beside_a_norm_lose_nothing():
    case = norm("p = Mul(x, x); h = Cast<to=10>(p); v = ReduceSum(h, last); y = Cast<to=1>(v)")
    case.oracle = [(f32(outliers()) ** 2).sum(-1, keepdims=True)]
    check(case)


def test_inner_output_stays_float16():
    outputs = load(norm(NORMS["power"]), outputs=["s", "y"])(outliers())
    assert [x.dtype for x in outputs.values()] == [np.float16] * 2
    assert np.isfinite(outputs["s"]).all()


def test_gradient_matches_float32():
    def gradient(dtype):
        model = load(norm(NORMS["power"], dtype))
        return jax.grad(lambda x: model(x)["y"].sum())(outliers().astype(dtype))

    np.testing.assert_allclose(gradient("float16"), gradient("float32"), rtol=5e-3, atol=1e-5)
