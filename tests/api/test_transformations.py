from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from onnx2jax import InputError
from tests.kit import assert_matches, expected, f32, i64, load, make, rand
from tests.models import convnet, encoder, mlp


def close(got, want, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), got, want)


@pytest.mark.parametrize("build", [convnet, encoder])
@pytest.mark.parametrize("form", ["closed over", "argument", "frozen"])
def test_jit_gives_the_outputs_in_graph_order(build, form):
    case = build()
    model = load(case)
    if form == "closed over":
        outputs = jax.jit(lambda feeds: model(feeds))(case.feeds)
    else:
        given = model.freeze(case.feeds) if form == "frozen" else model
        outputs = jax.jit(lambda model, feeds: model(feeds))(given, case.feeds)
    assert list(outputs) == [spec.name for spec in model.outputs]
    close(list(outputs.values()), expected(case))


def test_model_is_itself_a_function_to_transform():
    case = mlp()
    close(jax.jit(load(case))(case.feeds)["y"], expected(case)[0])


def test_frozen_model_packs_nothing_and_serves_other_batches():
    model = load(convnet())
    frozen = model.freeze(jax.ShapeDtypeStruct((1, 3, 6, 6), np.float32))
    x = rand(3, 3, 6, 6)
    assert len(jax.make_jaxpr(lambda model, x: model(x))(frozen, x).eqns) == 1
    close(frozen(x), model(x))
    retuned = jax.tree.map(lambda w: w * 2, model).freeze(x)
    assert jax.tree.structure(retuned) == jax.tree.structure(frozen)
    assert not np.allclose(retuned(x)["y"], frozen(x)["y"])


def test_vmap_batches_a_model_fixed_at_one_example():
    model, batched = load(convnet(batch=1)), convnet()
    close(jax.vmap(lambda x: model(x[None])["y"][0])(batched.feeds["x"]), expected(batched)[0])


def test_vmap_over_stacked_params_is_an_ensemble():
    model, x = load(convnet()), rand(2, 3, 6, 6)
    members = [jax.tree.map(lambda w, k=k: w * k, model) for k in (1, 0.5)]
    stacked = jax.tree.map(lambda *ws: jnp.stack(ws), *members)
    close(jax.vmap(lambda m: m(x)["y"])(stacked), np.stack([m(x)["y"] for m in members]))


@pytest.mark.parametrize("conv", ["auto", "lax", "im2col"])
def test_gradients_through_every_conv_path_match_finite_differences(conv):
    case = convnet(dtype="float64")
    model = load(case, conv=conv)
    with jax.enable_x64(True):
        function = jax.jit(lambda params, x: model.apply(params, x)["y"])
        check_grads(function, (model.params, case.feeds["x"]), order=1, eps=1e-6)


def test_second_order_checkpointed_and_scanned_calls_match_plain_jax():
    model, x = load(mlp()), jnp.asarray(rand(4))
    p = model.params

    def ours(x):
        return model(x[None])["y"][0]

    def plain(x):
        return jnp.tanh(x @ p["w1"].T + p["b1"]) @ p["w2"] + p["b2"]

    def rolled_out(f):
        def step(x, _):
            return x.at[:3].add(jax.checkpoint(f)(x)), None

        return jax.jit(jax.vmap(jax.grad(lambda x: jax.lax.scan(step, x, length=3)[0].sum())))

    close(jax.hessian(ours)(x), jax.hessian(plain)(x))
    close(jax.jvp(ours, (x,), (x,)), jax.jvp(plain, (x,), (x,)))
    close(rolled_out(ours)(rand(2, 4)), rolled_out(plain)(rand(2, 4)), 1e-4)
    assert jax.eval_shape(ours, x).shape == (3,)


def test_gradient_of_a_model_is_a_model():
    model, x = load(mlp()), rand(2, 4)
    grads = jax.grad(lambda m: m(x)["y"].sum())(model)
    close(grads.params, jax.grad(lambda p: model.apply(p, x)["y"].sum())(model.params))


def test_concrete_call_inside_jit_leaks_nothing():
    model, x = load(mlp()), rand(2, 4)
    with jax.checking_leaks():
        close(jax.jit(lambda shift: model(x)["y"] + shift)(0.0), model(x)["y"])


@pytest.mark.parametrize("build", [convnet, encoder])
def test_strict_promotion_settings_are_the_callers_alone(build):
    case = build()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        model = load(case)
        assert_matches(case, list(model(case.feeds).values()), expected(case))
        close(list(jax.jit(lambda m, f: m(f))(model, case.feeds).values()), expected(case))


def test_direct_call_is_64_bit_and_leaves_the_flag_off():
    model = load(make(17, "y = Add(x, one)", {"x": i64([0])}, {"one": i64(1)}))
    assert model([2**60])["y"].tolist() == [2**60 + 1]
    assert jnp.arange(2).dtype == np.int32


def test_inner_tensors_become_outputs_and_the_rest_is_pruned():
    case = encoder()
    model = load(case, outputs=["words", "sum"])
    assert [spec.name for spec in model.inputs] == ["ids"]
    outputs = model(case.feeds)
    close(outputs["words"], rand(10, 4)[case.feeds["ids"]])
    assert list(outputs) == ["words", "sum"]
    assert list(load(case, outputs="words").params) == ["embeddings"]
    with pytest.raises(InputError, match=r"no tensor 'word'. Did you mean 'words'"):
        load(case, outputs=["word"])


def test_pruning_drops_unsupported_nodes_and_keeps_unfused_values():
    case = make(17, "a = Neg(x)\n y = custom.Unknown(a)", {"x": f32([1])})
    assert load(case, outputs=["a"])([1])["a"].tolist() == [-1]
    conv = convnet()
    both = load(conv, outputs=["c", "n"])(conv.feeds)
    close(both["n"], load(conv, outputs=["n"])(conv.feeds)["n"])
    assert not np.allclose(both["c"], both["n"])


def test_bfloat16_rounds_the_products_alone():
    case = replace(convnet(), rtol=0.05, atol=0.02)
    model = load(case, precision="bfloat16")
    y = model(case.feeds)["y"]
    assert_matches(case, [y], expected(case))
    assert not np.allclose(y, expected(case)[0], rtol=1e-5, atol=1e-6)
    assert {w.dtype for w in model.params.values()} == {np.dtype(np.float32)}
    assert jnp.bfloat16 in [w.dtype for w in jax.tree.leaves(model.freeze(case.feeds))]


@pytest.mark.parametrize(("precision", "highest"), [("highest", True), ("fast", False)])
def test_precision_reaches_the_accelerators_program(precision, highest):
    model = load(convnet(), precision=precision)
    with jax.default_matmul_precision("bfloat16"):
        text = model.export(platforms=["tpu"]).mlir_module()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert ["HIGHEST" in line for line in lines] == [highest] * 4
