"""A real model that is larger than any proto."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx2jax
from benchmarks.zoo.sources import USUAL, export_python, run

FEEDS = {"input_ids": np.random.default_rng(0).integers(5, 250_000, (2, 16))}


@pytest.fixture
def exported():
    """Unlike tmp_path, which pytest keeps, this folder is deleted."""
    with contextlib.ExitStack() as cleanup:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        command = [export_python(USUAL, cleanup), "-m", "tests.reading.export_large", path]
        run(*command, cwd=Path(__file__).parents[2])
        yield path


def checked_result(model, path):
    [want] = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, FEEDS)
    [got] = model(FEEDS).values()
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)
    return np.asarray(got)


@pytest.mark.zoo
def test_model_over_2_gb_loads_runs_and_saves(exported):
    model = onnx2jax.load(exported)
    assert sum(x.nbytes for x in model.params.values()) > 2**31
    before = checked_result(model, exported)

    name, table = max(model.params.items(), key=lambda item: item[1].size)
    model = model.with_params({name: table * 1.5})
    with pytest.raises(onnx2jax.InputError, match="do not fit in one ONNX file"):
        model.save(exported, external_data=False)
    model.save(exported)
    after = checked_result(model, exported)
    assert abs(after - before).max() > 0.01
    assert len(list(exported.parent.iterdir())) == 2

    for read in (str, onnx.load):  # the second gives a proto that cannot be serialised
        model = onnx2jax.load(read(exported))
        np.testing.assert_array_equal(model(FEEDS)["last_hidden_state"], after)
