import copy
import pickle

import jax
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import onnx2jax
from onnx2jax import InputError
from onnx2jax.api import saving
from tests.kit import bools, f32, load, make, rand
from tests.models import convnet, encoder, mlp


def doubled(model):
    return jax.tree.map(lambda w: w * 2, model)


def assert_saved(model, path, feeds):
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {spec.name: feeds[spec.name] for spec in session.get_inputs()}
    reloaded = onnx2jax.load(path)(feeds)
    for (name, got), want in zip(model(feeds).items(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(got, reloaded[name])


def scattered_weights():
    """Weights in a Constant node, in a subgraph, and in a function that is called twice."""
    functions = """
        <domain: "local", opset_import: ["" : 18]>
        Gain (p) => (q) { g = Constant<value_floats=[2.0, 3.0]>()\n q = Mul(p, g) }"""
    body = """
        k = Constant<value=float[2] {3, 4}>()
        a = Add(x, k)
        b = local.Gain(a)
        c = local.Gain(b)
        y = If(flag) <
            then_branch = t () => (float[2] p) <float[2] w = {1, 2}> { p = Mul(c, w) },
            else_branch = e () => (float[2] q) <float[2] w = {5, 6}> { q = Mul(c, w) }>"""
    return make(18, body, {"x": rand(2), "flag": bools(False)}, functions=functions)


def wide():
    return make(17, "y = MatMul(x, w)", {"x": rand(1, 32)}, {"w": rand(32, 32)})


@pytest.mark.parametrize("build", [convnet, encoder, scattered_weights])
def test_onnxruntime_runs_the_new_weights(build, tmp_path):
    case = build()
    model = doubled(load(case))
    model.save(tmp_path / "tuned.onnx")
    assert_saved(model, tmp_path / "tuned.onnx", case.feeds)


def test_all_else_is_preserved(tmp_path):
    case = mlp()
    case.model.doc_string = "a model"
    case.model.metadata_props.add(key="labels", value="cat,dog")
    load(case).with_params({"b2": f32([1, 2, 3])}).save(tmp_path / "tuned.onnx")
    case.model.graph.initializer[-1].CopyFrom(numpy_helper.from_array(f32([1, 2, 3]), "b2"))
    assert onnx.load(tmp_path / "tuned.onnx", load_external_data=False) == case.model


def test_chosen_outputs_are_saved(tmp_path):
    case = encoder()
    model = doubled(load(case, outputs=["sum"]))
    model.save(tmp_path / "features.onnx")
    onnx.checker.check_model(tmp_path / "features.onnx")
    assert_saved(model, tmp_path / "features.onnx", {"ids": case.feeds["ids"]})


@pytest.mark.parametrize(
    ("body", "dtype", "rank"),
    [
        ("s = Shape(x)\n n = Gather(s, i)\n t = Concat<axis=0>(n, m)\n h = Reshape(x, t)", 1, 2),
        ("h = com.microsoft.Gelu(x)", 1, 3),
        ("g = com.microsoft.Gelu(x)\n n = NonZero(g)\n h = Transpose(n)", 7, 2),
        ("r = ReduceSum(x, m)\n h = Squeeze(r)", 1, 2),
        ("h = Constant<value=int32[2] {1, 2}>()", 6, 1),
    ],
    ids=["reshape", "contrib", "after-nonzero", "squeeze", "constant"],
)
def test_chosen_outputs_pass_the_checker(body, dtype, rank, tmp_path):
    body += "\n f = Cast<to=1>(h)\n y = ReduceSum<keepdims=0>(f)"
    feeds, consts = {"x": rand(5, 3, 4)}, {"i": np.array([0]), "m": np.array([-1])}
    case = make(13, body, feeds, consts, outputs="float y", dims={"x": ["n", 3, 4]})
    case.model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", dtype, [9] * 5))
    model = load(case, outputs=["h", "x"])
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    declared = onnx.load(tmp_path / "m.onnx").graph.output[0].type.tensor_type
    assert (declared.elem_type, len(declared.shape.dim)) == (dtype, rank)
    assert_saved(model, tmp_path / "m.onnx", feeds)


def test_weights_that_chosen_outputs_do_not_need_are_left_out(tmp_path):
    consts = {"a": rand(32, 32), "b": rand(32, 900)}
    case = make(17, "h = MatMul(x, a)\n y = MatMul(h, b)", {"x": rand(1, 32)}, consts)
    load(case, outputs=["h"]).save(tmp_path / "m.onnx", external_data=True)
    assert (tmp_path / "m.onnx.data").stat().st_size < consts["b"].nbytes


def test_saving_onto_the_mapped_file_harms_neither_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", 2000)
    case, path = wide(), tmp_path / "model.onnx"
    load(case).save(path)
    for _ in range(2):
        mapped, x = onnx2jax.load(path), case.feeds["x"]
        w = np.array(onnx2jax.load(path).params["w"])
        tuned = mapped.with_params({"w": w * 2})
        tuned.save(path)
        assert_saved(tuned, path, case.feeds)
        np.testing.assert_allclose(mapped(x)["y"], x @ w, atol=1e-5)
        assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(InputError, match="do not fit in one ONNX file"):
        tuned.save(path, external_data=False)


def test_failed_save_leaves_the_old_model_whole(tmp_path, monkeypatch):
    model, path = load(wide()), tmp_path / "model.onnx"
    model.save(path, external_data=True)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def fsync(descriptor):
        if len(list(tmp_path.glob("*.data"))) == 2:  # there was room for the new data only
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(InputError, match="No space left"):
        doubled(model).save(path, external_data=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("build", [encoder, scattered_weights])
def test_pickle_keeps_params_and_options(build):
    case = build()
    model = doubled(load(case, outputs=[case.model.graph.output[0].name], cache_size=7))
    restored = pickle.loads(pickle.dumps(model))
    jax.tree.map(np.testing.assert_array_equal, restored(case.feeds), model(case.feeds))
    assert restored.cache_info().maxsize == 7
    assert jax.tree.structure(copy.deepcopy(model)) == jax.tree.structure(model)


def test_pickle_needs_no_file(tmp_path):
    case = wide()
    load(case).save(tmp_path / "model.onnx", external_data=True)
    data = pickle.dumps(onnx2jax.load(tmp_path / "model.onnx"))
    (tmp_path / "model.onnx.data").unlink()
    np.testing.assert_array_equal(pickle.loads(data)(case.feeds)["y"], load(case)(case.feeds)["y"])
