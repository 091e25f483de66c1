import io

import jax
import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx2jax
from tests.kit import check, f32, i64, load, make, rand
from tests.models import mlp
from tests.reading.files import assert_runs


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO])
def test_loads_from_memory(form):
    assert_runs(form(mlp().model.SerializeToString()))


def test_loading_leaves_a_proto_unchanged():
    proto = mlp().model
    assert_runs(proto)
    assert proto == mlp().model


def test_every_unsupported_node_is_listed_at_once():
    body = """
        a = custom.First(x)
        b = custom.First(a)
        unused = custom.Dead(x)
        c = Relu<sharpness=2>(b)
        y = If(flag) <
            then_branch = t () => (float[2] p) { p = custom.Inner(c) },
            else_branch = e () => (float[2] q) { q = Gelu(c) }>"""
    case = make(17, body, {"x": rand(2), "flag": np.array(True)}, outputs="float[2] y")
    with pytest.raises(onnx2jax.UnsupportedOpError) as caught:
        load(case)
    for part in (
        "custom.First (opset 1) has no lowering: node 'a' and 1 more",
        "custom.Dead",
        "custom.Inner",
        "Gelu (opset 17)",
        "Relu (opset 17) has the unknown attribute 'sharpness'",
        "register_op",
    ):
        assert part in str(caught.value)


def test_newer_opset_loads_with_a_warning():
    case = make(21, "y = Relu(x)", {"x": f32([-1, 2])})
    case.model.opset_import[0].version = 99
    with pytest.warns(onnx2jax.Onnx2JaxWarning, match="opset 99"):
        model = load(case)
    assert model(case.feeds)["y"].tolist() == [0, 2]


def test_weights_in_constant_nodes_are_params():
    body = "w = Constant<value=float[2] {3, 4}>()\n y = Mul(x, w)"
    case = make(17, body, {"x": rand(2)})
    check(case, jit=True)
    assert {name: x.tolist() for name, x in load(case).params.items()} == {"w": [3, 4]}


def test_sibling_subgraphs_keep_their_own_weights_under_one_name():
    body = """
        y = If(flag) <
            then_branch = t () => (float[2] a) <float[2] w = {1, 2}> { a = Mul(x, w) },
            else_branch = e () => (float[2] b) <float[2] w = {5, 6}> { b = Mul(x, w) }>"""
    model = load(make(17, body, {"x": rand(2), "flag": np.array(True)}))
    assert model(x=[1, 1], flag=True)["y"].tolist() == [1, 2]
    assert model(x=[1, 1], flag=False)["y"].tolist() == [5, 6]
    assert len(model.params) == 2


def test_initializer_that_is_an_input_is_an_optional_input():
    case = make(13, "y = Mul(x, gain)", {"x": rand(2), "gain": rand(2)}, {"gain": f32([2, 3])})
    model = load(case)
    assert [spec.name for spec in model.inputs] == ["x"]
    assert model([1, 1])["y"].tolist() == [2, 3]
    assert model([1, 1], gain=[7, 8])["y"].tolist() == [7, 8]
    assert model([1, 1])["y"].tolist() == [2, 3]


@pytest.mark.parametrize("option", [{"conv": "fft"}, {"cache_size": 0}])
def test_bad_options_are_refused(option):
    with pytest.raises(onnx2jax.InputError, match=next(iter(option))):
        load(mlp(), **option)


def test_function_may_import_an_opset_with_the_same_meaning():
    functions = '<domain: "local", opset_import: ["" : 17]> Rectify (p) => (q) { q = Relu(p) }'
    case = make(
        18, "y = local.Rectify(x)", {"x": f32([-1, 2])}, functions=functions, outputs="float[2] y"
    )
    assert load(case)(case.feeds)["y"].tolist() == [0, 2]


def test_function_keeps_its_own_opset():
    """Before opset 13, Softmax works on all the axes from its own on."""
    functions = '<domain: "local", opset_import: ["" : 11]> Old (p) => (q) { q = Softmax(p) }'
    feeds = {"x": np.zeros((1, 2, 2), np.float32)}
    case = make(18, "y = local.Old(x)", feeds, functions=functions, outputs="float[1, 2, 2] y")
    np.testing.assert_array_equal(load(case)(feeds)["y"], np.full((1, 2, 2), 0.25))


def test_function_may_return_its_input_or_one_value_twice():
    functions = """<domain: "local", opset_import: ["" : 18]>
        F (p) => (p, q, q) { r = Abs(p)\n q = Neg(r) }"""
    outputs = "float[1] a, float[1] b, float[1] c"
    case = make(18, "a, b, c = local.F(x)", {"x": f32([2])}, functions=functions, outputs=outputs)
    assert [x.item() for x in load(case)(case.feeds).values()] == [2, -2, -2]


def test_names_in_a_legacy_code_page_load():
    data = mlp().model.SerializeToString().replace(b"w1", b"\xe91").replace(b"batch", b"b\xe4tch")
    assert_runs(data)
    assert "\\xe91" in onnx2jax.load(data).params


def test_sparse_strings_are_placed_by_their_coordinates():
    case = make(18, "y = Identity(w)", {}, outputs="string[2, 2] y")
    values = numpy_helper.from_array(np.array(["a"], object), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(i64([[1, 0]])), [2, 2])
    case.model.graph.sparse_initializer.append(sparse)
    assert load(case)()["y"].tolist() == [["", ""], ["a", ""]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": [0]}, "the main graph has no tensor 0"),
        ({"outputs": [["y"]]}, "outputs must be a flat list"),
        ({"donate": [0]}, "donate names the unknown input 0"),
        ({"donate": True}, "donate must be a flat list"),
        ({"buckets": {0: [8]}}, "buckets names the unknown dimension 0"),
        ({"buckets": {"batch": np.array(8)}}, r"buckets\['batch'\] must be a flat list"),
    ],
)
def test_options_of_the_wrong_form_are_input_errors(options, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        load(mlp(), **options)


@pytest.mark.parametrize("transform", [lambda call: call, jax.jit], ids=["direct", "jit"])
def test_a_random_key_in_place_of_an_input_is_explained(transform):
    model = load(mlp())
    with pytest.raises(onnx2jax.InputError, match="Pass a key by keyword, as rng_key"):
        transform(lambda key: model(key))(jax.random.key(0))
