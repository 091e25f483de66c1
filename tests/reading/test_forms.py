import os

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.reading.loading import read_model
from tests.kit import f32, load, make, rand
from tests.models import mlp
from tests.reading.files import assert_runs, refusal
from tests.versions import is_old

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
each_form = pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])


def as_text(model, form):
    if form == "onnxtxt" and is_old(onnx):
        pytest.skip(f"onnx {onnx.__version__} prints floats to six digits")
    return onnx.serialization.registry.get(form).serialize_proto(model).decode()


def assert_same(source, model):
    ours, wanted = read_model(source), read_model(model)
    assert list(map(str, ours.graph.nodes)) == list(map(str, wanted.graph.nodes))
    assert ours.inputs == wanted.inputs
    np.testing.assert_equal(ours.constants, wanted.constants)


@pytest.mark.parametrize(
    "name", ["my model.onnx", "modèle 模型.ONNX", "model", "-m[1].onnx", "binary.json", "~no.onnx"]
)
def test_any_name_loads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(mlp().model.SerializeToString())
    assert_same(name, mlp().model)


@each_form
def test_text_form_runs_whatever_its_name(form, tmp_path):
    (tmp_path / "model.onnx").write_text(as_text(mlp().model, form))
    assert_runs(tmp_path / "model.onnx")


@each_form
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_loads_as_windows_saves_it(form, encoding):
    comment = "" if form == "json" else "# Résumé <of> {the} (model)\n"
    text = f"\n  {comment}{as_text(mlp().model, form)}\n\n".replace("\n", "\r\n")
    assert_same(text.encode(encoding), mlp().model)


def test_text_in_a_legacy_code_page_is_not_guessed():
    text = f"# Résumé\n{as_text(mlp().model, 'onnxtxt')}"
    assert "save it as UTF-8" in refusal(text.encode("cp1252"))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("json", "is not valid ONNX JSON: Failed to load JSON"),
        ("textproto", "is not valid ONNX textproto: "),
        ("onnxtxt", "is not valid ONNX text: [ParseError at position (line: "),
    ],
)
def test_truncated_text_gets_the_parsers_complaint_in_brief(form, cause):
    text = as_text(make(18, "y = Neg(w)", {}, {"w": rand(999)}).model, form)
    message = refusal(text[: len(text) // 2].encode())
    assert cause in message
    assert len(message) < 500


def rich():
    """Much that a careless printer would drop."""
    functions = """<domain: "local", opset_import: ["" : 18]>
        Gain <k: float = 0.1> (p) => (q) { q = LeakyRelu<alpha: float = @k>(p) }"""
    body = '["/first/Mul é"] a = Mul(x, w)\n y = local.Gain<k = 0.33333334>(a)'
    weights = {"w": f32([1 / 3, 1e-40]), "half": rand(2, dtype="float16"), "odd": f32([np.nan])}
    dims = {"x": ["batch", 2]}
    case = make(18, body, {"x": rand(3, 2)}, weights, functions=functions, dims=dims)
    case.model.doc_string = 'Two "lines",\nwith a \\.'
    case.model.metadata_props.add(key="labels", value="chat, 犬")
    return case


@each_form
@pytest.mark.parametrize("external_data", [False, True])
def test_saving_back_keeps_the_form_and_loses_nothing(form, external_data, tmp_path):
    model, path = rich().model, tmp_path / f"model.{form.upper()}"
    model.graph.initializer.append(onnx.numpy_helper.from_array(rand(300), "large"))
    path.write_text(as_text(model, form), "utf-8")
    for _ in range(2):
        tuned = onnx2jax.load(path).with_params({"w": f32([2 / 3, 1e30])})
        tuned.save(path, external_data=external_data)
    assert len(os.listdir(tmp_path)) == 1 + external_data
    saved = onnx.load(path, form)
    model.graph.initializer[0].raw_data = f32([2 / 3, 1e30]).tobytes()
    assert as_text(saved, "onnxtxt") == as_text(model, "onnxtxt")
    assert_same(path, model)


def test_form_that_would_lose_something_is_refused(tmp_path):
    case = mlp()
    case.model.graph.node[0].doc_string = "the first layer"
    with pytest.raises(onnx2jax.InputError, match=r"not keep this model's graph.node.doc_string"):
        load(case).save(tmp_path / "model.onnxtxt", external_data=True)
    assert not os.listdir(tmp_path)


def test_param_with_no_tensor_to_hold_it_is_not_dropped(tmp_path):
    functions = """<domain: "local", opset_import: ["" : 18]>
        Gain <k> (p) => (q) { g = Constant<value_floats: floats = @k>()\n q = Mul(p, g) }"""
    model = load(make(18, "y = local.Gain<k=[2.0, 3.0]>(x)", {"x": rand(2)}, functions=functions))
    with pytest.raises(onnx2jax.InputError, match="param 'g' cannot be saved"):
        model.with_params({"g": f32([4, 5])}).save(tmp_path / "model.onnx")
