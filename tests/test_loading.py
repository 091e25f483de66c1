import io
import mmap
import sys
import types

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.graph.loading import read_model
from tests.kit import assert_matches, check, expected, f32, load, make, rand
from tests.models import mlp


def assert_runs(source, case=None):
    case = case or mlp()
    assert_matches(case, list(onnx2jax.load(source)(case.feeds).values()), expected(case))


def save_with_external_data(folder, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(mlp().model, folder / name, **options)
    return folder / name


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO])
def test_loads_from_memory(form):
    assert_runs(form(mlp().model.SerializeToString()))


def test_loading_leaves_a_proto_unchanged():
    proto = mlp().model
    assert_runs(proto)
    assert proto == mlp().model


def test_loads_external_data_by_path_and_by_file_object(tmp_path, monkeypatch):
    path = save_with_external_data(tmp_path / "models")
    assert_runs(path)
    with path.open("rb") as file:
        assert_runs(file)
    monkeypatch.chdir(path.parent)
    assert_runs(path.name)


def test_external_data_is_mapped(tmp_path):
    owner = read_model(save_with_external_data(tmp_path)).constants["w1"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def hub_cache(root):
    """The Hugging Face cache's layout: every file of a snapshot is a link into blobs/."""
    blobs, snapshot = root / "blobs", root / "snapshots" / "abc" / "onnx"
    save_with_external_data(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in {"model.onnx": "1111", "weights.bin": "2222"}.items():
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot


def test_loads_through_the_hub_caches_links(tmp_path):
    assert_runs(hub_cache(tmp_path) / "model.onnx")


def test_loads_through_a_link_to_the_model_alone(tmp_path):
    (tmp_path / "current.onnx").symlink_to(save_with_external_data(tmp_path / "v1"))
    assert_runs(tmp_path / "current.onnx")


def test_hub_url_downloads_external_data_too(tmp_path, monkeypatch):
    snapshot, requests = hub_cache(tmp_path), []

    def download(repo, filename, revision):
        requests.append((repo, filename, revision))
        return str(snapshot.parent / filename)

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download)
    )
    assert_runs("hf://org/repo@v2/onnx/model.onnx")
    assert requests == [
        ("org/repo", "onnx/model.onnx", "v2"),
        ("org/repo", "onnx/weights.bin", "v2"),
    ]


def test_hub_url_needs_a_file_and_the_client(monkeypatch):
    with pytest.raises(onnx2jax.LoadError, match="hf://org/repo/file"):
        onnx2jax.load("hf://org/repo")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnx2jax.LoadError, match="pip install huggingface_hub"):
        onnx2jax.load("hf://org/repo/model.onnx")


def test_bytes_cannot_find_external_data(tmp_path):
    with pytest.raises(onnx2jax.LoadError, match=r"'weights.bin'.*by its path"):
        onnx2jax.load(save_with_external_data(tmp_path).read_bytes())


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
