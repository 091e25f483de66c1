"""Params of other shapes."""

import jax
import numpy as np
import pytest
from onnx import helper

import onnx2jax
from tests.api.surgery import assert_gives, check_resize, reloaded
from tests.encoders import WIDTH, classifier
from tests.kit import expected, f32, i64, load, make, rand
from tests.models import convnet, mlp


@pytest.mark.parametrize("classes", [1, 5])
def test_a_new_head(classes, tmp_path):
    new = {"w2": rand(8, classes), "b2": rand(classes)}
    check_resize(mlp(), tmp_path, new)
    assert load(mlp()).resized(new).outputs[0].shape == ("batch", classes)


def test_a_larger_vocabulary(tmp_path):
    case, state = classifier("dynamo", layers=1)
    case.feeds = {**case.feeds, "ids": case.feeds["ids"] + 15}
    table = np.concatenate([state["embeddings.weight"], rand(5, WIDTH)])
    check_resize(case, tmp_path, {"embeddings.weight": table})


def test_statistics_follow_a_narrower_convolution():
    model = load(convnet(), outputs=["n"])
    new = {name: x[:2] for name, x in model.params.items()}
    with pytest.raises(onnx2jax.InputError, match=r"BatchNormalization.*'mean' and 'variance'"):
        model.resized(new)
    narrow = model.resized({**new, "mean": rand(4, seed=2)[:2], "variance": f32([1, 2])})
    assert narrow.params.keys() == new.keys()
    feeds = convnet().feeds
    np.testing.assert_allclose(narrow(feeds)["n"], model(feeds)["n"][:, :2], atol=1e-5)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("is_named", [False, True], ids=["fixed", "named"])
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = Conv(x, w)", lambda n: (3, n, 3, 3), lambda n: (3, n, 2, 2)),
        ("y = Conv<group=2>(x, w)", lambda n: (2, 2 * n, 4), lambda n: (4, n, 2)),
        (
            "s = Tanh(x) t = Transpose<perm=[0, 3, 1, 2]>(s) y = Conv(t, w)",
            lambda n: (3, 3, 3, n),
            lambda n: (4, n, 1, 1),
        ),
        ("y = Gemm<transB=1>(x, w)", lambda n: (3, n), lambda n: (4, n)),
        ("y = Gemm<transA=1>(x, w)", lambda n: (n, 3), lambda n: (n, 4)),
        ("y = MatMul(x, w)", lambda n: (3, 3, n), lambda n: (n, 4)),
    ],
    ids=["Conv", "groups", "channels-last", "transB", "transA", "MatMul"],
)
def test_an_input_follows_its_first_layer(body, x, w, is_named, width, tmp_path):
    def declared(n):
        return tuple("n" if is_named and x(0)[i] == 0 else size for i, size in enumerate(x(n)))

    def case_of(n):
        feeds, consts = {"x": rand(*x(n))}, {"w": rand(*w(n))}
        return make(
            17, f"{body} z = Neg(x)", feeds, consts, dims={"x": declared(n)}, outputs="y, z"
        )

    old, new = case_of(3), case_of(width)
    for output, y in zip(old.model.graph.output, expected(old), strict=True):
        output.type.CopyFrom(helper.make_tensor_type_proto(1, y.shape))
    model, want = load(old).resized({"w": rand(*w(width))}), expected(new)
    assert model.inputs[0].shape == declared(width)
    assert [spec.shape for spec in model.outputs] == [y.shape for y in want]
    assert_gives(new, model, want)
    assert_gives(new, model, expected(reloaded(model, new, tmp_path, new.feeds)))


def test_an_inner_input_follows_once_it_is_saved(tmp_path):
    back, new = load(mlp(), inputs=["a"]), {"w2": rand(6, 3)}
    with pytest.raises(onnx2jax.InputError, match="save this model and load the file"):
        back.resized(new)
    back.save(tmp_path / "back.onnx")
    y = onnx2jax.load(tmp_path / "back.onnx").resized(new)(rand(2, 6))["y"]
    np.testing.assert_allclose(y, rand(2, 6) @ rand(6, 3) + rand(3), atol=1e-5)


def test_an_input_that_cannot_follow_is_named():
    case = make(17, "f = Flatten(x) y = MatMul(f, w)", {"x": rand(2, 3, 1)}, {"w": rand(3, 4)})
    new = {"w": rand(5, 4)}
    with pytest.raises(onnx2jax.InputError, match=r"'x' stays float32\[2, 3, 1\].* in the file"):
        load(case).resized(new)
    case.model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    with pytest.warns(onnx2jax.Onnx2JaxWarning, match="not checked"):
        y = load(case).resized(new)(rand(2, 5, 1))["y"]
    np.testing.assert_allclose(y, rand(2, 5, 1)[..., 0] @ new["w"], atol=1e-5)


def test_a_model_with_named_channels_is_checked():
    case = convnet()
    case.model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "num_channels"
    assert load(case).resized({"up": rand(4, 5, 2, 2)}).outputs[0].shape[1] == 5
    with pytest.raises(onnx2jax.InputError, match="would broadcast 'bias'"):
        load(case).resized({"bias": rand(1)})


@pytest.mark.parametrize(
    "body", ["h = Reshape(x, sizes)", "c = Greater(x, x) f = Compress(x, c) h = Reshape(f, sizes)"]
)
def test_shapes_that_cannot_be_checked_are_told(body):
    consts = {"sizes": i64([7, 3]), "w": rand(3, 2)}
    case = make(17, f"{body} y = MatMul(h, w)", {"x": rand(21)}, consts, dims={"x": ["n"]})
    with pytest.warns(onnx2jax.Onnx2JaxWarning, match="shapes of 'w' are not checked"):
        load(case).resized({"w": rand(3, 1)})


def test_a_sequence_forgets_its_elements_sizes():
    case = make(17, "p = MatMul(x, w) y = SequenceConstruct(p)", {"x": rand(2)}, {"w": rand(2, 3)})
    assert load(case).outputs[0].shape == (3,)
    assert load(case).resized({"w": rand(2, 5)}).outputs[0].shape == (None,)


def test_a_shorter_table_of_positions():
    body = """shape = Shape(x) length = Slice(shape, one, two)
        places = Slice(table, zero, length, one) y = Add(x, places)"""
    consts = {"table": rand(1, 64), "zero": i64([0]), "one": i64([1]), "two": i64([2])}
    model = load(make(17, body, {"x": rand(1, 3)}, consts, dims={"x": [1, "length"]}))
    y = model.resized({"table": rand(1, 8)})(rand(1, 3))["y"]
    np.testing.assert_allclose(y, rand(1, 3) + rand(1, 8)[:, :3])


def test_other_params_and_the_cut_stay():
    model = load(mlp(), inputs=["a"]).with_params({"b2": f32([1, 2, 3])})
    resized = model.resized({"w2": rand(8, 3, seed=1)})
    want = rand(2, 8) @ rand(8, 3, seed=1) + f32([1, 2, 3])
    np.testing.assert_allclose(resized(rand(2, 8))["y"], want, atol=1e-5)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"w2": rand(8, 5)}, r"'w2' from \(8, 3\) to \(8, 5\): node 'y' .*\[3\].* reads 'b2'"),
        ({"w2": rand(7, 3)}, r"node 'p' \(MatMul.*float32\[7, 3\].* reads 'w2'"),
        ({"w2": rand(8, 1)}, r"would broadcast 'p' from \(2, 1\) to \(2, 3\). It reads 'b2'"),
        ({"b1": rand(1)}, r"would broadcast 'b1' from \(1,\) to \(2, 8\)"),
        ({"w2": rand(8)}, r"rank of the old one, float32\[8, 3\], but it is float32\[8\]"),
        ({"w22": rand(8)}, "unknown param 'w22'. Did you mean 'w2'"),
    ],
)
def test_shapes_that_do_not_fit_are_named(new, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        load(mlp(), trainable=["w2"]).resized(new)


def test_traced_values_are_refused():
    with pytest.raises(onnx2jax.InputError, match="'b2' is being traced"):
        jax.jit(lambda b: load(mlp()).resized({"b2": b}))(rand(3))


@pytest.mark.parametrize("classes", [2, 8])
@pytest.mark.parametrize("shape", [(2, 3), (2, 5, 3)])
def test_a_reshape_must_not_move_classes_into_the_batch(shape, classes):
    consts = {"w": rand(3, 4), "sizes": i64([-1, 4])}
    model = load(make(17, "p = MatMul(x, w) y = Reshape(p, sizes)", {"x": rand(*shape)}, consts))
    new = {"w": rand(3, classes)}
    with pytest.raises(onnx2jax.InputError, match=r"Reshape.* would turn .* It reads 'sizes'"):
        model.resized(new)
    y = model.resized({**new, "sizes": jax.numpy.array([-1, classes])})(rand(*shape))["y"]
    np.testing.assert_allclose(y, rand(*shape).reshape(-1, 3) @ new["w"], atol=1e-5)


@pytest.mark.parametrize("name", ["scale", "shift", "bias"])
def test_one_value_must_not_serve_all_channels(name):
    with pytest.raises(onnx2jax.InputError, match=f"do not fit together.*reads.*'{name}'"):
        load(convnet()).resized({name: rand(1)})


def test_one_value_must_not_serve_a_whole_layer_norm():
    case = make(17, "y = LayerNormalization(x, w)", {"x": rand(2, 3)}, {"w": rand(3)})
    with pytest.raises(onnx2jax.InputError, match="would broadcast 'w'"):
        load(case).resized({"w": rand(1)})


@pytest.mark.parametrize(
    "body",
    [
        """y = If(go) <then_branch = a () => (float[2, 3] p) { p = MatMul(x, w) },
            else_branch = b () => (float[2, 3] q) { t = MatMul(x, w) q = Neg(t) }>""",
        """h = MatMul(x, w) y = Loop(count, go, h) <body = b (int64 i, bool c, float[2, 3] s)
            => (bool d, float[2, 3] t) { d = Identity(c) t = Tanh(s) }>""",
    ],
    ids=["If", "Loop"],
)
def test_the_shapes_that_subgraphs_declare_follow(body, tmp_path):
    feeds, consts = {"x": rand(2, 4), "go": np.array(True)}, {"w": rand(4, 3), "count": i64(2)}
    case = make(17, body, feeds, consts, outputs="float[2, 3] y")
    model = load(case).resized({"w": rand(4, 5)})
    assert model.outputs[0].shape == (2, 5)
    assert_gives(case, model, expected(reloaded(model, case, tmp_path, feeds)))
