"""Starting a model at inner tensors."""

from dataclasses import replace

import numpy as np
import pytest

import onnx2jax
from tests.api.surgery import assert_gives, check_cut, reloaded
from tests.encoders import classifier
from tests.kit import assert_matches, expected, f32, i64, load, make, rand
from tests.models import convnet, mlp


@pytest.mark.parametrize("case", [classifier(layers=1)[0], convnet()], ids=["encoder", "convnet"])
def test_the_halves_compose_and_save(case, tmp_path):
    check_cut(case, tmp_path)


def test_the_model_keeps_the_inputs_and_params_that_it_needs():
    hidden = "/encoder/layer.0/last/LayerNormalization_output_0"
    case, _ = classifier()
    tail = load(case, inputs=[hidden])
    assert {x.name: str(x) for x in tail.inputs} == {
        hidden: "float32[?, ?, 16]",
        "mask": "int64[batch, length]",
    }
    assert tail.params.keys() == {*load(case).select("*.layer.1"), *load(case).select("classifier")}


SPLIT = make(17, "a, b = Split<axis=1>(x) y = Mul(a, b)", {"x": rand(3, 4)})
BRANCH = make(
    17,
    """a = Relu(x)
    y = If(c) <then_branch = t () => (float[3] p) { p = Neg(a) },
               else_branch = e () => (float[3] q) { q = Abs(x) }>""",
    {"x": rand(3), "c": np.array(True)},
)
SIZES = make(
    17,
    "s = Shape(like) y = Reshape(x, s)",
    {"x": rand(6), "like": rand(3, 2)},
    outputs="float[?, ?] y",
)
UNKNOWN = make(17, "a = custom.Decode(x) y = Neg(a)", {"x": rand(3)}, outputs="float[3] y")
UNKNOWN.model.graph.value_info.add().CopyFrom(UNKNOWN.model.graph.input[0])
UNKNOWN.model.graph.value_info[0].name = "a"
LISTED = make(
    17,
    "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis=0>(s)",
    {"x": rand(2)},
    outputs="float[?] y",
)


@pytest.mark.parametrize(
    ("case", "given", "want"),
    [
        pytest.param(SPLIT, {"a": rand(3, 2)}, rand(3, 2) * rand(3, 4)[:, 2:], id="one-of-two"),
        pytest.param(BRANCH, {"a": f32([1, 2, 3])}, f32([-1, -2, -3]), id="captured"),
        pytest.param(SIZES, {"s": i64([2, 3])}, rand(6).reshape(2, 3), id="shape"),
        pytest.param(
            UNKNOWN, {"a": f32([1, 2, 3])}, f32([-1, -2, -3]), id="after-unknown-operator"
        ),
        pytest.param(LISTED, {"s": [f32([1]), f32([2, 3])]}, f32([1, 2, 3]), id="sequence"),
        pytest.param(
            mlp(), {"p": rand(2, 3), "b2": f32([1, 2, 3])}, rand(2, 3) + f32([1, 2, 3]), id="weight"
        ),
    ],
)
def test_any_tensor_can_be_an_input(case, given, want, tmp_path):
    model = load(case, inputs=given)
    assert [x.name for x in model.inputs][: len(given)] == list(given)
    feeds = {**case.feeds, **given}
    assert_gives(replace(case, feeds=feeds), model, [want])
    assert_matches(case, expected(reloaded(model, case, tmp_path, feeds)), [want])


def test_both_ends_can_be_chosen(tmp_path):
    case, h = mlp(), rand(2, 8)
    model = load(case, inputs=["h"], outputs=["a"])
    assert_matches(case, model(h)["a"], np.tanh(h))
    assert_matches(case, expected(reloaded(model, case, tmp_path, {"h": h})), [np.tanh(h)])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["hh"], "no tensor 'hh'. Did you mean 'h'"),
        (["h", "a"], "'h', but no output depends on it"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        load(mlp(), inputs=inputs)


def test_the_backends_inputs_stay_the_data():
    case = mlp()
    assert_matches(case, onnx2jax.backend.run_model(case.model, inputs=case.feeds), expected(case))
    [y] = onnx2jax.backend.prepare(case.model, inputs=["p"]).run(rand(2, 3))
    assert_matches(case, y, rand(2, 3) + rand(3))
