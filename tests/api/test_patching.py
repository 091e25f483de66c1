"""Changing tensors on their way."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.api.surgery import check_patch
from tests.encoders import FEEDS, classifier, logits_by_hand
from tests.kit import assert_matches, expected, f32, i64, load, make, optimized, rand
from tests.models import convnet, mlp

CASE = mlp()
X = CASE.feeds["x"]
W1, B1, W2, B2 = rand(8, 4), rand(8), rand(8, 3), rand(3)


def by_hand(change, x=X):
    return jnp.tanh(change(x @ W1.T + B1)) @ W2 + B2


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", [classifier(layers=1)[0], convnet()], ids=["encoder", "convnet"])
def test_a_patch_equals_an_edited_graph(case):
    check_patch(case)


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: lambda s: jax.vmap(f)(s * X[0])],
    ids=["jit", "grad", "jit-grad", "vmap"],
)
def test_a_patch_may_close_over_traced_values(transform):
    model = load(CASE)
    got = transform(lambda s: model.patched({"h": lambda h: h * s})(X)["y"].sum())(0.5)
    close(got, transform(lambda s: by_hand(lambda h: h * s).sum())(0.5))


def test_one_of_three_merged_products_can_be_patched():
    case, state = classifier(layers=1)
    model, path = load(case, checkpoint=True), "encoder.layer.0.attention.value"

    def ours(shift, params):
        patch = {"/encoder/layer.0/attention/value/Add_output_0": lambda v: v + shift}
        return model.patched(patch).apply(params, FEEDS)["logits"].sum()

    def theirs(shift):
        return logits_by_hand(state, lambda at, y: y + shift if at == path else y).sum()

    close(jax.jit(jax.grad(ours))(rand(16), model.params), jax.jit(jax.grad(theirs))(rand(16)))


def test_inputs_weights_and_outputs_can_be_patched():
    patches = {"x": lambda x: 2 * x, "b1": jnp.zeros_like, "y": lambda y: -y}
    close(load(CASE).patched(patches)(X)["y"], -by_hand(lambda h: h - B1, 2 * X))


def test_a_patch_reaches_subgraphs_and_shapes():
    body = """s = Shape(x)
        y = If(c) <then_branch = t () => (float[?, ?] p) { p = Reshape(x, s) },
                   else_branch = e () => (float[?, ?] q) { q = Neg(x) }>"""
    case = make(17, body, {"x": rand(2, 3), "c": np.array(True)})
    model = load(case).patched({"x": lambda x: x + 1, "s": lambda s: s[::-1]})
    close(model(case.feeds)["y"], rand(2, 3).reshape(3, 2) + 1)


def test_a_patch_works_under_jit_between_sizes_that_depend_on_values():
    body = """at = NonZero(x) kept = Gather(x, at) h = ReduceSum<keepdims=0>(kept)
        large = Greater(x, h) picked = Compress(x, large) y = ReduceSum<keepdims=0>(picked)"""
    x = f32([0, 1, 2, 0, 5])
    model = load(make(17, body, {"x": x}))
    assert jax.jit(lambda x, s: model.patched({"h": lambda h: h * s})(x)["y"])(x, 0.2) == 7
    with pytest.raises(onnx2jax.DynamicShapeError, match=r"patch for 'kept'.* after its last use"):
        jax.jit(lambda x: model.patched({"kept": lambda h: h})(x))(x)


@pytest.mark.parametrize("names", [["g"], ["g", "h"], ["x", "g", "y"]])
def test_a_size_that_depends_on_values_waits_for_a_patch(names):
    body = """at = NonZero(mask) g = Neg(x) h = Abs(g) kept = Gather(h, at)
        y = ReduceSum<keepdims=0>(kept)"""
    x, mask = f32([1, 2, 3, 4]), f32([0, 1, 0, 1])
    model = load(make(17, body, {"x": x, "mask": mask}))

    def scaled(s, mask):
        return model.patched(dict.fromkeys(names, lambda h: h * s))(x, mask)["y"]

    count = len(names)
    close(jax.jit(jax.value_and_grad(scaled))(2.0, mask), (6 * 2**count, 3 * count * 2**count))


def test_patches_add_up_and_leave_the_model_alone():
    model = load(CASE)
    model(X)
    twice = model.patched({"h": lambda h: h + 1}).patched({"h": lambda h: h * 3})
    close(twice(X)["y"], by_hand(lambda h: (h + 1) * 3))
    assert_matches(CASE, list(model(X).values()), expected(CASE))


def test_another_function_costs_no_compile_and_sees_true_shapes():
    model, seen = load(CASE, shapes="padded"), []
    model.patched({"h": lambda h: h})(X)
    compiled = model.cache_info().misses
    model.patched({"h": lambda h: seen.append(h) or h})(X)
    close(seen[0], X @ W1.T + B1)
    assert model.cache_info().misses == compiled


def test_patched_models_share_their_packed_weights():
    model = load(convnet())
    first, second = (optimized(model.patched({name: abs})).constants for name in ("g", "u"))
    folded = [name for name, x in first.items() if getattr(x, "recipe", None)]
    assert folded
    assert all(first[name] is second[name] for name in folded)


def test_a_patch_runs_with_the_callers_types():
    def noisy(h):
        return h + jax.random.normal(jax.random.key(0), h.shape)

    close(load(CASE).patched({"h": noisy})(X)["y"], by_hand(noisy))


def test_a_patch_survives():
    model = load(CASE).patched({"h": jnp.abs})
    want, call = by_hand(jnp.abs), jax.jit(lambda model, x: model(x)["y"])
    close(model.with_params({"b2": B2 + 1})(X)["y"], want + 1)
    close(call(model, X), want)
    close(call(model.patched({"y": jnp.negative}), X), -want)
    close(call(model.freeze(X), X), want)
    close(model.resized({"w2": W2[:, :2], "b2": B2[:2]})(X)["y"], want[:, :2])
    close(jax.export.deserialize(model.export().serialize()).call(X[:2])["y"], want[:2])


def test_saving_and_pickling_refuse_a_patch(tmp_path):
    model = load(CASE).patched({"h": jnp.abs})
    with pytest.raises(onnx2jax.InputError, match="cannot be saved, because its patches for 'h'"):
        model.save(tmp_path / "model.onnx")
    with pytest.raises(onnx2jax.InputError, match="cannot be pickled, because its patches for 'h'"):
        pickle.dumps(model)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ({"hh": abs}, "no tensor 'hh'. Did you mean 'h'"),
        ({"h": f32(1)}, "must map the names of tensors to functions"),
        ({"h": lambda h: h[0]}, r"for 'h' must give .* float32\[5, 8\], but it gave float32\[8\]"),
        ({"h": lambda h: None}, "but it gave NoneType"),
    ],
)
def test_bad_patches_are_named(patches, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        load(CASE).patched(patches)(X)


def test_a_failing_patch_is_named():
    with pytest.raises(
        onnx2jax.OperatorError, match=r"patch for 'h' fails on .*KeyError"
    ) as caught:
        load(CASE).patched({"h": lambda h: {}["gain"]})(X)
    assert isinstance(caught.value.__cause__, KeyError)


def test_no_tracer_leaks():
    model = load(CASE, checkpoint=True)
    with jax.checking_leaks():
        got = jax.jit(lambda s: model.patched({"h": lambda h: h * s})(X)["y"])(2.0)
    close(got, by_hand(lambda h: h * 2))


def test_floats_do_not_become_integers():
    case = make(17, "y = Neg(x)", {"x": i64([2**40, 3])})
    assert load(case).patched({"x": lambda x: x + 1})(case.feeds)["y"].tolist() == [
        -(2**40) - 1,
        -4,
    ]
    with pytest.raises(onnx2jax.InputError, match=r"int64\[2\], but it gave float64\[2\]"):
        load(case).patched({"x": lambda x: x / 2})(case.feeds)


def test_complex_numbers_do_not_become_floats():
    case = make(17, "y = Neg(x)", {"x": rand(2)})
    with pytest.raises(onnx2jax.InputError, match=r"float32\[2\], but it gave complex64\[2\]"):
        load(case).patched({"x": jax.numpy.fft.fft})(case.feeds)


def test_integers_do_not_wrap_around():
    case = make(17, "y = Neg(x)", {"x": np.int32([1])})
    with pytest.raises(onnx2jax.InputError, match="int32 cannot hold"):
        load(case).patched({"x": lambda x: np.int64([2**40])})(case.feeds)


def test_a_patched_shape_is_blamed_under_jit():
    case = make(17, "s = Shape(x) y = Reshape(x, s)", {"x": rand(2, 3)})
    with pytest.raises(onnx2jax.DynamicShapeError, match="or patch no tensor that it depends on"):
        jax.jit(load(case).patched({"s": lambda s: s[::-1]}))(case.feeds)


def test_old_sets_of_patched_names_are_forgotten():
    body = " ".join(f"x{i + 1} = Tanh(x{i})" for i in range(8))
    model = load(make(17, body, {"x0": rand(2)}, outputs="x8"), cache_size=2)
    graphs = []
    for i in range(1, 8):
        patched = model.patched({f"x{i}": jnp.negative})
        graphs.append(weakref.ref(optimized(patched).graph))
        np.testing.assert_allclose(patched(rand(2))["x8"], -model(rand(2))["x8"], rtol=1e-6)
    gc.collect()
    assert sum(graph() is not None for graph in graphs) <= 2
