"""Slopes at ties and corners. The expected values are those of PyTorch 2.13."""

import jax
import numpy as np
import pytest

from tests.kit import f32, i64, load, make

CONSTS = {"zero": f32(0), "one": f32(1), "six": f32(6), "quarter": f32([0.25])}
CONSTS |= {"first": i64(0), "second": i64(1), "third": i64(2)}
PARTS = "a = Gather(x, first)\n b = Gather(x, second)\n c = Gather(x, third)\n"


@pytest.mark.parametrize(
    ("body", "x", "slopes"),
    [
        ("y = Abs(x)", [-2, 0, 2], [-1, 0, 1]),
        ("y = ReduceL1(x)", [-2, 0, 2], [-1, 0, 1]),
        ("y = ReduceL2(x)", [0, 0], [0, 0]),
        ("y = Clip(x, zero, six)", [-1, 0, 3, 6, 7], [0, 1, 1, 1, 0]),
        ("y = Clip(x, , six)", [6, 7], [1, 0]),
        (PARTS + "y = Clip(a, b, c)", [0, 0, 6], [1, 0, 0]),
        (PARTS + "y = Clip(a, b, c)", [-1, 0, 6], [0, 1, 0]),
        (PARTS + "y = Clip(a, b, c)", [0, 3, 1], [0, 0, 1]),
        ("y = Relu(x)", [0], [0]),
        ("y = LeakyRelu<alpha=0.1>(x)", [0], [0.1]),
        ("y = PRelu(x, quarter)", [0], [0.25]),
        ("y = ThresholdedRelu(x)", [1], [0]),
        ("y = Elu<alpha=2.0>(x)", [0], [2]),
        ("y = Celu<alpha=2.0>(x)", [0], [1]),
        ("y = Selu(x)", [0], [1.7580993]),
        ("y = Softplus(x)", [0], [0.5]),
        ("y = Softsign(x)", [0], [1]),
        ("y = Shrink<bias=0.5>(x)", [-0.5, 0.5], [0, 0]),
        ("y = HardSigmoid<alpha=0.16666667>(x)", [-3, 0, 3], [0, 1 / 6, 0]),
        ("y = HardSwish(x)", [-3, 0, 3], [0, 0.5, 1]),
        ("y = Max(x, one)", [1], [0.5]),
        ("y = Min(x, one)", [1], [0.5]),
        ("y = ReduceMax(x)", [1, 1], [0.5, 0.5]),
        ("y = ReduceProd(x)", [0, 2], [2, 0]),
        ("y = Pow(x, zero)", [0, 2], [0, 0]),
        ("y = Pow(x, one)", [0, 2], [1, 1]),
        (PARTS + "y = Pow(a, b)", [0, 0, 0], [0, 0, 0]),
        (PARTS + "y = Pow(a, b)", [0, 2, 0], [0, 0, 0]),
        ("n = LpNormalization<p=1>(x)\n y = Gather(n, second)", [0, 1], [0, 0]),
        ('n = ai.onnx.ml.Normalizer<norm="L1">(x)\n y = Gather(n, second)', [0, 1], [0, 0]),
        ("y = GlobalLpPool<p=1>(x)", [[[0, 1]]], [[[0, 1]]]),
        ("y = LpPool<p=1, kernel_shape=[2]>(x)", [[[0, 1]]], [[[0, 1]]]),
    ],
)
def test_slope(body, x, slopes):
    model = load(make(17, body, {"x": f32(x)}, CONSTS))
    for derivative in (jax.grad, jax.jacfwd):
        got = derivative(lambda x: model(x)["y"].sum())(f32(x))
        np.testing.assert_allclose(got, slopes, atol=1e-6)


def test_clip_by_attributes():
    model = load(make(9, "y = Clip<min=0.0, max=6.0>(x)", {"x": f32([0, 6, 7])}))
    assert jax.grad(lambda x: model(x)["y"].sum())(f32([0, 6, 7])).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("body", "curvature"),
    [("y = Abs(x)", [2, 0, 2]), ("y = Clip(x, zero, six)", [0, 2, 2])],
)
def test_hessian(body, curvature):
    model = load(make(17, body, {"x": f32([-1, 0, 1])}, CONSTS))
    got = jax.hessian(lambda x: (model(x)["y"] ** 2).sum())(f32([-1, 0, 1]))
    np.testing.assert_array_equal(got, np.diag(curvature))


def test_loser_of_a_maximum_ignores_an_infinite_slope():
    model = load(make(17, "m = Max(x, zero) y = Sqrt(m)", {"x": f32([-1, 4])}, {"zero": f32(0)}))
    np.testing.assert_array_equal(jax.grad(lambda x: model(x)["y"].sum())(f32([-1, 4])), [0, 0.25])
