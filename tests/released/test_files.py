"""Pickles and saved files from the first release, which `record.py` wrote, still work."""

import lzma
import pickle
import shutil
import subprocess
import sys
from dataclasses import asdict

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.api.model import parts
from tests.released.record import FOLDER, OPTIONS, observed, tiny, tuned

PICKLES = pickle.loads(lzma.decompress((FOLDER / "pickles.xz").read_bytes()))


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if isinstance(theirs, np.ndarray):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
        else:
            assert ours == theirs


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_behaves_as_it_did(name):
    data, want = PICKLES[name]
    assert_same(observed(pickle.loads(data)), want)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_pickle_keeps_its_option(option):
    models = pickle.loads(PICKLES[option][0]), onnx2jax.load(tiny(), **{option: OPTIONS[option]})
    old, new = (asdict(parts(model)[0].module.options)[option] for model in models)
    assert old == new


def test_an_old_tree_structure_fits_a_new_load():
    assert pickle.loads(PICKLES["tree structure"][0]) == jax.tree.structure(onnx2jax.load(tiny()))


def test_pickles_load_in_a_process_that_has_imported_nothing():
    script = "import pickle, sys; print(len([*map(pickle.loads, pickle.load(sys.stdin.buffer))]))"
    data = pickle.dumps([data for data, _ in PICKLES.values()])
    out = subprocess.check_output([sys.executable, "-c", script], input=data, cwd=FOLDER.parents[1])
    assert int(out) == len(PICKLES)


@pytest.mark.parametrize("name", ["inline.onnx", "external.onnx"])
def test_a_saved_file_gives_what_it_did(name):
    assert_same(observed(onnx2jax.load(FOLDER / name)), PICKLES["tuned"][1])


def test_a_saved_file_can_be_saved_over(tmp_path):
    for file in FOLDER.glob("external.onnx*"):
        shutil.copy(file, tmp_path)
    model = tuned(onnx2jax.load(path := tmp_path / "external.onnx"))
    model.save(path, external_data=True)
    assert_same(observed(onnx2jax.load(path)), observed(model))
