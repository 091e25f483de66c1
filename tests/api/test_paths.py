"""Module paths, and what goes by them: `summary`, `select`, `trainable` and `untrainable`."""

import pickle
import re

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import structure_of
from tests.encoders import FEEDS, LAYER_SIZE, Exporter, classifier, logits_by_hand
from tests.kit import expected, f32, load, make, rand, rename
from tests.models import convnet, mlp

STYLES = ["legacy", "dynamo", "tensorflow"]


def size(params):
    return sum(x.size for x in params.values())


def paths_of(model):
    homes = structure_of(model).paths.qualified_names
    return {str(home): name for name in model.params for home in homes[name]}


def chain(*layers):
    """Products and sums in a row. Each layer is a node's name, an operator and a weight's name."""
    steps = [f"t{i + 1} = {op}(t{i}, w{i})" for i, (_, op, _) in enumerate(layers)]
    names = {f"w{i}": weight for i, (_, _, weight) in enumerate(layers)}
    shapes = [(2, 2) if op == "MatMul" else (2,) for _, op, _ in layers]
    weights = {f"w{i}": rand(*shape, seed=i) for i, shape in enumerate(shapes)}
    case = make(17, "\n".join(steps), {"t0": rand(1, 2)}, weights, outputs=f"t{len(layers)}")
    for node, (name, _, _) in zip(case.model.graph.node, layers, strict=True):
        node.name = name
    return rename(case, names)


@pytest.mark.parametrize("style", STYLES)
def test_each_param_has_its_path_in_the_source_model(style):
    case, state = classifier(style)
    model = load(case)
    paths = paths_of(model)
    assert paths.keys() == state.keys()
    for path, value in state.items():
        np.testing.assert_array_equal(model.select(path)[paths[path]], value)
    assert size(model.select("*.layer.1.*")) == size(model.select("encoder.layer.1")) == LAYER_SIZE
    assert model.select("*").keys() == model.params.keys()


@pytest.mark.parametrize(
    ("layers", "want"),
    [
        pytest.param(
            [("/net/net.0/net.0.1/MatMul", "MatMul", "onnx::MatMul_1")],
            ["net.0.1.weight"],
            id="sequential",
        ),
        pytest.param(
            [
                ("/h.0/fc/MatMul", "MatMul", "onnx::MatMul_1"),
                ("/h.0/fc/Add", "Add", "body.h.0.fc.bias"),
                ("/h.0/proj/MatMul", "MatMul", "onnx::MatMul_2"),
            ],
            ["body.h.0.fc.weight", "body.h.0.fc.bias", "body.h.0.proj.weight"],
            id="container-that-is-not-called",
        ),
        pytest.param(
            [
                ("/net/net.0/MatMul", "MatMul", "onnx::MatMul_1"),
                ("/net/net.0/Add", "Add", "net.net.0.bias"),
            ],
            ["net.net.0.weight", "net.net.0.bias"],
            id="list-named-like-its-owner",
        ),
        pytest.param(
            [
                ("/fc/MatMul", "MatMul", "onnx::MatMul_1"),
                ("/fc_1/MatMul", "MatMul", "onnx::MatMul_2"),
            ],
            ["fc.weight", "fc_1.weight"],
            id="another-module-with-a-suffix",
        ),
        pytest.param(
            [("MatMul_0", "MatMul", "1612"), ("Add_1", "Add", "layer.3.fc.bias")],
            ["layer.3.fc.weight", "layer.3.fc.bias"],
            id="no-scopes",
        ),
        pytest.param(
            [("net/dense/MatMul;net/dense/a/Relu", "MatMul", "const_fold_opt__7")],
            ["net.dense.weight"],
            id="tflite",
        ),
    ],
)
def test_exporters_habits(layers, want):
    assert list(paths_of(load(chain(*layers)))) == want


def test_a_module_that_is_called_twice_is_one_module():
    e = Exporter()
    w = e.weight("fc", "weight", 2, 2, transposed=True)
    e.add("fc_1", "MatMul", e.add("fc", "MatMul", "x", w), w, output="y")
    model = load(e.case({"x": rand(1, 2)}, [1, 2], {"y": [1, 2]}))
    assert list(model.select("fc")) == [w]
    assert "fc_1" not in repr(model.summary())


def test_a_pattern_that_matches_nothing_offers_paths():
    case, _ = classifier()
    nearest = r"'\*\.layers\.1\.\*' matches no param.* nearest paths are 'encoder\.layer\.1',"
    with pytest.raises(onnx2jax.InputError, match=nearest):
        load(case).select("*.layers.1.*")
    for option in ("trainable", "untrainable"):
        with pytest.raises(onnx2jax.InputError, match=nearest):
            load(case, **{option: ["classifier", "*.layers.1.*"]})
    with pytest.raises(onnx2jax.InputError, match="must be a string"):
        load(case).select(["*"])


@pytest.mark.parametrize("style", ["legacy", "dynamo"])
def test_sharing_is_told(style):
    e = Exporter(style)
    first = second = e.weight("a", "bias", 2)
    if style == "legacy":
        second = e.add("", "Identity", first, output="b.bias")
    e.add("b", "Add", e.add("a", "Add", "x", first), second, output="y")
    case = e.case({"x": rand(1, 2)}, [1, 2], {"y": [1, 2]})
    told = "shared the tensor 'a.bias' between modules, as 'a.bias', 'b.bias'"
    with pytest.warns(onnx2jax.Onnx2JaxWarning, match=told):
        assert list(load(case).select("b.*")) == ["a.bias"]
    with pytest.warns(onnx2jax.Onnx2JaxWarning, match=told):
        assert not load(case, untrainable=["b"]).params
    assert repr(load(case, trainable=["*.bias"]).summary()).count("2 params, shared") == 2


def test_summary_has_modules_operators_tensors_and_counts():
    case, state = classifier("dynamo")
    model = load(case, untrainable=["embeddings"])
    text = repr(model.summary())
    assert text.startswith(f"{size(state) - state['embeddings.weight'].size:,} params\n")
    assert f"\n    encoder.layer.1: {LAYER_SIZE:,} params\n" in text
    assert re.search(r"weight +embeddings.weight +float32\[20, 16\] +fixed", text)
    assert re.search(r"Gather +/embeddings/Gather_output_0 +float32\[batch, length, 16\]", text)
    assert re.search(r"Softmax +\S+ +float32\[2, 2, 4, 4\]", repr(model.summary(FEEDS)))
    page = model.summary()._repr_html_()
    assert page.count("<details>") == page.count("</details>") == 24
    assert "/encoder/layer.1/attention/query/MatMul_output_0" in page


def test_summary_keeps_names_as_text():
    name = "<script>\x1b[2J"
    summary = load(chain((f"/{name}/MatMul", "MatMul", name))).summary()
    assert "\x1b" not in repr(summary)
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()


def test_chosen_params_get_the_whole_models_gradients():
    case, state = classifier(layers=1)
    model = load(case, trainable=["*.layer.0.*", "classifier"], untrainable=["*.bias", "*.key"])
    wanted = [x for x in state if re.fullmatch(r"(.*layer\.0|classifier)(?!.*key).*weight", x)]
    paths = paths_of(model)
    assert sorted(paths) == sorted(wanted)
    assert len(jax.tree.leaves(model)) == len(wanted)
    got = jax.jit(jax.grad(lambda model: (model(FEEDS)["logits"] ** 2).sum()))(model).params
    want = jax.jit(jax.grad(lambda state: (logits_by_hand(state) ** 2).sum()))(state)
    for path, name in paths.items():
        np.testing.assert_allclose(got[name], want[path], rtol=1e-4, atol=1e-5)
    restored = pickle.loads(pickle.dumps(model.with_params(got)))
    assert jax.tree.structure(restored) == jax.tree.structure(model)
    np.testing.assert_array_equal(restored(FEEDS)["logits"], model.apply(got, FEEDS)["logits"])


def test_a_frozen_weight_is_not_called_unknown():
    with pytest.raises(onnx2jax.InputError, match=r"'w1' is a fixed constant.*trainable="):
        load(mlp(), trainable=["w2"]).with_params(load(mlp()).params)


def test_no_params_at_all():
    model = load(mlp(), trainable=[])
    assert model.params == {}
    np.testing.assert_allclose(model(mlp().feeds)["y"], expected(mlp())[0], atol=1e-5)


def test_trainable_takes_a_constant_that_the_default_leaves_out(tmp_path):
    case = make(
        17,
        "p = MatMul(x, w) y = Mul(p, gain)",
        {"x": rand(3, 2)},
        {"w": rand(2, 2), "gain": f32(2)},
    )
    assert list(load(case, trainable=["*"]).params) == ["w"]
    model, [y] = load(case, trainable=["gain"]), expected(case)
    grads = jax.grad(lambda params: model.apply(params, case.feeds)["y"].sum())(model.params)
    np.testing.assert_allclose(grads["gain"], y.sum() / 2, rtol=1e-5)
    model.with_params({"gain": f32(6)}).save(tmp_path / "model.onnx")
    np.testing.assert_allclose(onnx2jax.load(tmp_path / "model.onnx")(case.feeds)["y"], 3 * y, 1e-5)


def test_statistics_can_be_trained():
    case = rename(convnet(), {"mean": "norm.running_mean", "shift": "norm.bias"})
    model = load(case, trainable=["*.running_mean", "norm.*"])
    grads = jax.grad(lambda model: model(case.feeds)["y"].sum())(model).params
    assert grads.keys() == {"norm.running_mean", "norm.bias", "scale"}
    gain = rand(4) / np.sqrt(f32([1, 2, 3, 4]) + 1e-5)
    np.testing.assert_allclose(grads["norm.running_mean"], -gain * grads["norm.bias"], rtol=1e-4)


@pytest.mark.parametrize(("name", "why"), [("scales", "decides a shape"), ("at", "holds int64")])
def test_some_constants_cannot_be_params(name, why):
    consts = {"scales": f32([1, 2]), "at": np.int64([0])}
    case = make(17, 'r = Resize(x, "", scales) y = Gather(r, at)', {"x": rand(2, 2)}, consts)
    with pytest.raises(onnx2jax.InputError, match=f"'{name}' cannot be a param, because it {why}"):
        load(case, trainable=[name])


@pytest.mark.parametrize("pattern", ["norm", "norm.*", "*"])
def test_untrainable_wins_over_a_chosen_constant(pattern):
    case = rename(convnet(), {"mean": "norm.running_mean", "shift": "norm.bias"})
    assert load(case, trainable=["*.running_mean"], untrainable=[pattern]).params == {}


def test_untrainable_must_match_a_weight():
    case = make(
        17, "p = MatMul(x, w) y = Mul(p, c)", {"x": rand(3, 2)}, {"w": rand(2, 2), "c": f32(2)}
    )
    case = rename(case, {"w": "layer.weight", "c": "/layer/Constant_output_0"})
    with pytest.raises(onnx2jax.InputError, match=r"matches no param.*'layer'"):
        load(case, untrainable=["/layer/*"])
    fixed = rename(convnet(), {"mean": "norm.running_mean"})
    assert load(fixed, untrainable=["*.running_mean"]).params.keys() == load(fixed).params.keys()


def test_a_trained_float_attribute_is_saved(tmp_path):
    case = make(17, "gain = Constant<value_float=2.0>() y = Mul(x, gain)", {"x": rand(3)})
    assert load(case).params == {}
    load(case, trainable=["gain"]).with_params({"gain": f32(6)}).save(tmp_path / "model.onnx")
    np.testing.assert_allclose(onnx2jax.load(tmp_path / "model.onnx")(rand(3))["y"], 6 * rand(3))


@pytest.mark.parametrize("method", ["with_params", "resized"])
def test_a_path_in_place_of_a_name_is_told_the_name(method):
    model, path = load(classifier("legacy", layers=1)[0]), "encoder.layer.0.attention.query.weight"
    [(name, weight)] = model.select(path).items()
    with pytest.raises(onnx2jax.InputError, match=f"is the path of '{name}'"):
        getattr(model, method)({path: weight})


def test_summary_takes_paths_of_any_depth():
    case = make(17, "y = MatMul(x, w)", {"x": rand(3, 2)}, {"w": rand(2, 2)})
    summary = load(rename(case, {"w": "a." * 1500 + "weight"})).summary()
    assert str(summary).startswith("4 params\na: 4 params")
    assert "MatMul" in summary._repr_html_()
