"""Model files for the loading tests."""

import onnx
import pytest

import onnx2jax
from tests.kit import assert_matches, expected
from tests.models import mlp

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 99\n"


def assert_runs(source, case=None):
    case = case or mlp()
    assert_matches(case, list(onnx2jax.load(source)(case.feeds).values()), expected(case))


def save_with_external_data(folder, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(mlp().model, folder / name, **options)
    return folder / name


def refusal(source, **options):
    with pytest.raises(onnx2jax.LoadError) as caught:
        onnx2jax.load(source, **options)
    return str(caught.value)


def mock_hub(monkeypatch, folder):
    """Serve every repository from `folder`. The result gains each request."""
    requests = []

    def download(repo, filename, revision, **kind):
        requests.append((repo, filename, revision, *kind.values()))
        return str((folder / filename).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return requests
