import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.reading.hub import HubFile
from onnx2jax.reading.loading import read_model
from tests.kit import make, rand
from tests.reading.files import POINTER, assert_runs, mock_hub, refusal, save_with_external_data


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
    requests = mock_hub(monkeypatch, hub_cache(tmp_path).parent)
    assert_runs("hf://org/repo@v2/onnx/model.onnx")
    assert requests == [
        ("org/repo", "onnx/model.onnx", "v2"),
        ("org/repo", "onnx/weights.bin", "v2"),
    ]


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("hf://org/repo@refs/pr/3", ("refs/pr/3",)),
        ("hf://org/repo@a%2Fb", ("a/b",)),
        ("https://hf.co/org/repo/blob/refs%2Fpr%2F3", ("refs/pr/3",)),
        ("hf://datasets/org/repo", (None, "dataset")),
        ("https://huggingface.co/org/repo/blob/main", ("main",)),
        ("https://huggingface.co/spaces/org/repo/resolve/v1", ("v1", "space")),
    ],
)
def test_hub_addresses(address, parts, tmp_path, monkeypatch):
    requests = mock_hub(monkeypatch, hub_cache(tmp_path).parent)
    onnx2jax.load(f"{address}/onnx/model.onnx")
    assert requests == [("org/repo", f"onnx/{x}", *parts) for x in ("model.onnx", "weights.bin")]


def test_address_of_a_download_is_unquoted_and_loses_its_query():
    file = HubFile.parse("https://huggingface.co/org/repo/resolve/main/a%20b.onnx?download=true")
    assert (file.repo, str(file.path), file.revision) == ("org/repo", "a b.onnx", "main")


@pytest.mark.parametrize(
    "address",
    ["hf://org/repo@refs/pr/3", "hf://datasets/org/repo", "hf://buckets/org/name/model.onnx"],
)
def test_address_of_no_file_in_a_repository_is_refused(address):
    assert "does not name a file" in refusal(address)


def test_a_length_of_zero_means_the_tensors_size(tmp_path):
    assert_runs(with_entry(save_with_external_data(tmp_path), "length", 0))


def test_a_location_may_step_back_within_the_folder(tmp_path):
    (tmp_path / "a").mkdir()
    assert_runs(with_entry(save_with_external_data(tmp_path), "location", "a/../weights.bin"))


def test_hub_url_needs_a_file_and_the_client(monkeypatch):
    with pytest.raises(onnx2jax.LoadError, match="hf://org/repo/file"):
        onnx2jax.load("hf://org/repo")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnx2jax.LoadError, match="pip install huggingface_hub"):
        onnx2jax.load("hf://org/repo/model.onnx")


def test_bytes_cannot_find_external_data(tmp_path):
    with pytest.raises(onnx2jax.LoadError, match=r"'weights.bin'.*by its path"):
        onnx2jax.load(save_with_external_data(tmp_path).read_bytes())


def test_loads_through_links_to_blobs_that_repos_share(tmp_path):
    snapshot = hub_cache(tmp_path / "models--org--repo")
    for blob in (tmp_path / "models--org--repo" / "blobs").iterdir():
        shared = tmp_path / "blobs" / blob.name[:2] / blob.name
        shared.parent.mkdir(parents=True)
        blob.symlink_to(blob.rename(shared))
    assert_runs(snapshot / "model.onnx")


def with_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == key:
            entry.value = str(value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["data/poids é.bin", "./weights.bin", "link", "hard"])
def test_data_may_lie_anywhere_inside_the_folder(location, tmp_path):
    path = save_with_external_data(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to("weights.bin")
    for name in ("hard", "data/poids é.bin"):
        (tmp_path / name).hardlink_to(tmp_path / "weights.bin")
    assert_runs(with_entry(path, "location", location))


@pytest.mark.parametrize("folder", ["model", "models--org--repo/snapshots/abc"])
@pytest.mark.parametrize(
    "location",
    [
        "{outside}",
        "{up}",
        "inner/../{up}",
        "..\\secret.bin",
        "C:secret.bin",
        "link",
        "linked/secret.bin",
    ],
)
def test_data_outside_the_folder_is_refused(folder, location, tmp_path):
    path = save_with_external_data(tmp_path / folder)
    (tmp_path / "private").mkdir()
    outside = (path.parent / "weights.bin").rename(tmp_path / "private" / "secret.bin")
    (path.parent / "inner").mkdir()
    (path.parent / "link").symlink_to(outside)
    for link in (path.parent / "linked", tmp_path / "blobs"):
        link.symlink_to(outside.parent)
    location = location.format(outside=outside, up=os.path.relpath(outside, path.parent))
    message = refusal(with_entry(path, "location", location))
    assert f"{str(path)!r} keeps weights in the file {location!r}, which leads outside" in message
    with path.open("rb") as file:
        assert refusal(file) == message


def test_hub_model_cannot_leave_its_folder(tmp_path, monkeypatch):
    with_entry(save_with_external_data(tmp_path / "onnx"), "location", "../weights.bin")
    requests = mock_hub(monkeypatch, tmp_path)
    assert "leads outside the model's folder" in refusal("hf://org/repo/onnx/model.onnx")
    assert len(requests) == 1


def test_hub_model_names_the_data_that_cannot_be_downloaded(tmp_path, monkeypatch):
    save_with_external_data(tmp_path).with_name("weights.bin").unlink()
    mock_hub(monkeypatch, tmp_path)
    assert "cannot download 'weights.bin' from 'org/repo'" in refusal("hf://org/repo/model.onnx")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        pytest.param(lambda data: None, "missing. Copy or download it to '{data}'", id="missing"),
        pytest.param(
            lambda data: data.write_bytes(bytes(200)),
            "cut short. It has 200 bytes, but tensor 'w2' ends at 256. Download or copy it again",
            id="short",
        ),
        pytest.param(lambda data: data.touch(), "empty. Download", id="empty"),
        pytest.param(lambda data: data.write_bytes(POINTER * 9), "a Git LFS pointer", id="pointer"),
        pytest.param(lambda data: data.write_text("<html></html>"), "an HTML page", id="html"),
        pytest.param(lambda data: data.mkdir(), "not a regular file", id="folder"),
        pytest.param(os.mkfifo, "not a regular file", id="pipe"),
        pytest.param(lambda data: data.symlink_to(data), "missing", id="link-to-itself"),
    ],
)
def test_unusable_data_file_gets_its_cause(spoil, cause, tmp_path):
    path, data = save_with_external_data(tmp_path), tmp_path / "weights.bin"
    data.unlink()
    spoil(data)
    start = f"{str(path)!r} keeps weights in the file 'weights.bin', which is "
    assert refusal(path).startswith(start + cause.format(data=data))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("length", 8, "float32[8, 4] takes 128 bytes, but it has 8"),
        ("offset", -1, "its external data cannot be"),
        ("offset", "soon", "'soon'"),
        ("location", "", "its external data cannot be"),
    ],
)
def test_wrong_entry_is_blamed_on_its_tensor(key, value, cause, tmp_path):
    message = refusal(with_entry(save_with_external_data(tmp_path), key, value))
    assert "has a damaged tensor, 'w1'" in message
    assert cause in message


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="reads Linux's memory map")
def test_packed_weights_do_not_keep_their_file_in_memory(tmp_path):
    case = make(17, "y = MatMul(x, w)", {"x": rand(2, 512)}, {"w": rand(512, 512)})
    path = tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=True, location="packed.data")
    model = onnx2jax.load(path)
    model(case.feeds)
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "packed.data"))[2]
    assert re.search(r"Rss: +(\d+)", mapping)[1] == "0"
    np.testing.assert_array_equal(model.params["w"], rand(512, 512))
