import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import InputError
from tests.kit import f32, load, make, rand
from tests.models import convnet, mlp


def test_params_are_the_trainable_weights_in_onnx_layout():
    params = load(convnet()).params
    assert list(params) == ["kernel", "scale", "shift", "depthwise", "bias", "pointwise", "up"]
    np.testing.assert_array_equal(params["kernel"], rand(4, 3, 3, 3))


def test_scalars_and_scales_are_not_params_but_a_single_bias_is():
    body = """
        r = Resize(x, , scales)
        s = Pow(r, exponent)
        e = Add(s, epsilon)
        p = MatMul(e, w)
        y = Add(p, b)"""
    consts = {"scales": f32([1, 2]), "exponent": f32(2), "epsilon": f32([1e-5])}
    case = make(18, body, {"x": rand(3, 2)}, consts | {"w": rand(4, 1), "b": rand(1)})
    assert list(load(case).params) == ["w", "b"]


def test_gradient_of_apply_matches_a_handwritten_network():
    model, x = load(mlp()), rand(5, 4)

    def handwritten(p):
        return (jnp.tanh(x @ p["w1"].T + p["b1"]) @ p["w2"] + p["b2"]).sum()

    got = jax.grad(lambda p: model.apply(p, x)["y"].sum())(model.params)
    for name, want in jax.grad(handwritten)(model.params).items():
        np.testing.assert_allclose(got[name], want, rtol=1e-5, atol=1e-6)


def test_new_params_change_the_result_without_compiling_or_touching_the_original():
    model, x = load(mlp()), rand(5, 4)
    before = model(x)["y"]
    replacement = rand(8, 4, seed=9)
    tuned = model.with_params({"w1": replacement})
    want = np.tanh(x @ replacement.T + rand(8)) @ rand(8, 3) + rand(3)
    replacement[:] = 0
    np.testing.assert_allclose(tuned(x)["y"], want, atol=1e-5)
    np.testing.assert_array_equal(model(x)["y"], before)
    assert model.cache_info().misses == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w3": rand(8, 4)}, "unknown param 'w3'"),
        ({"w1": rand(4, 8)}, r"'w1' must be float32\[8, 4\], but it is float32\[4, 8\]"),
        ({"w1": None}, "but it is NoneType"),
        (rand(8, 4), "must map names to arrays"),
    ],
)
def test_wrong_params_are_refused(params, message):
    with pytest.raises(InputError, match=message):
        load(mlp()).apply(params, rand(5, 4))


def test_attention_mask_is_not_a_param():
    consts = {"w": rand(2, 2), "mask": f32([[0, -np.inf], [0, 0]])}
    case = make(
        17, "s = MatMul(x, w)\n m = Add(s, mask)\n y = Softmax(m)", {"x": rand(2, 2)}, consts
    )
    assert list(load(case).params) == ["w"]


def test_donating_the_params_leaves_the_model_whole():
    case = mlp()
    model = load(case)
    before = model(case.feeds)["y"]
    for array in model.params.values():
        array.delete()  # as donation does
    np.testing.assert_array_equal(model(case.feeds)["y"], before)
    np.testing.assert_array_equal(model.params["w2"], rand(8, 3))


def test_frozen_model_keeps_float64():
    case = convnet(dtype="float64")
    model = load(case)
    np.testing.assert_array_equal(model.freeze(case.feeds)(case.feeds)["y"], model(case.feeds)["y"])
