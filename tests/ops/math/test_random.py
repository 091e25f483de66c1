import jax
import numpy as np
import pytest

from tests.kit import bools, check, f32, load, make, node, rand

COUNT = 20_000


def sample(case, seed=0):
    outputs = load(case)(case.feeds, rng_key=jax.random.key(seed))
    return [np.asarray(output) for output in outputs.values()]


@pytest.mark.parametrize(
    ("op_type", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", {"shape": [COUNT], "mean": 3.0, "scale": 2.0}, "f4", 3, 2),
        ("RandomUniform", {"shape": [COUNT], "low": -1.0, "dtype": 11}, "f8", 0, 3**-0.5),
        ("RandomNormalLike", {"dtype": 10}, "f2", 0, 1),
        ("RandomUniformLike", {"high": 6.0}, "f4", 3, 3**0.5),
        ("Bernoulli", {"dtype": 9}, "?", 0.2, 0.4),
    ],
)
def test_distribution(op_type, attributes, dtype, mean, deviation):
    feeds = {} if "shape" in attributes else {"x": np.full(COUNT, 0.2, "f4")}
    [y] = sample(node(op_type, feeds, **attributes))
    assert (y.shape, y.dtype) == ((COUNT,), dtype)
    y = y.astype("f8")
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.03 * deviation)


def test_multinomial():
    probabilities = f32([[0.1, 0.6, 0.3], [0.5, 0.25, 0.25]])
    [y] = sample(node("Multinomial", {"x": np.log(probabilities) + 2}, sample_size=COUNT))
    assert y.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row) / COUNT for row in y], probabilities, atol=0.015)


@pytest.fixture(scope="module")
def noise():
    body = """
        a = RandomNormalLike(x)
        b = RandomNormalLike(x)
        seeded = RandomNormalLike<seed=1.0>(x)
        other = RandomNormalLike<seed=2.0>(x)"""
    model = load(make(21, body, {"x": rand(8)}, outputs="a, b, seeded, other"))
    return lambda **options: np.stack(list(model(rand(8), **options).values())), model


def test_only_seeded_nodes_repeat_without_a_key(noise):
    run, _ = noise
    first, second = run(), run()
    assert (first == second).all(axis=1).tolist() == [False, False, True, True]
    assert len({row.tobytes() for row in first}) == 4


def test_a_key_decides_everything_also_under_jit(noise):
    run, model = noise
    key = jax.random.key(0)
    first = run(rng_key=key)
    np.testing.assert_array_equal(run(rng_key=key), first)
    assert (run(rng_key=jax.random.key(1)) != first).all()
    jitted = jax.jit(lambda key: model(rand(8), rng_key=key))(key)
    np.testing.assert_allclose(np.stack(list(jitted.values())), first, rtol=1e-6)


def dropout(training, size=COUNT):
    feeds = {"x": rand(size), "ratio": f32(0.25), "training": bools(training)}
    return node("Dropout", feeds, outputs="y, mask")


def test_dropout_in_training():
    case = dropout(True)
    y, mask = sample(case)
    assert mask.mean() == pytest.approx(0.75, abs=0.015)
    np.testing.assert_allclose(y, case.feeds["x"] * mask / 0.75, rtol=1e-6)


def test_dropout_at_inference():
    check(dropout(False, 5))
    check(node("Dropout", {"x": rand(5)}, outputs="y, mask"))
    check(node("Dropout", {"x": rand(5)}, opset=7, ratio=0.9))
