"""Cutting, patching and resizing tiny exports of real architectures, with random weights.

The files are not in the repository. ONNX2JAX_ARCHITECTURES names their folder.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.api.surgery import check_cut, check_patch, check_resize
from tests.kit import Case, i64, load, rand

FOLDER = os.environ.get("ONNX2JAX_ARCHITECTURES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="ONNX2JAX_ARCHITECTURES is not set")

IDS = i64([[1, 5, 9, 3], [2, 2, 7, 4]])
#: Each model's inputs, and the width of its last feed-forward layer.
MODELS = {
    "convnextv2.legacy": ({"pixel_values": rand(2, 3, 32, 32)}, 64),
    "convnextv2.dynamo": ({"pixel_values": rand(2, 3, 32, 32)}, 64),
    "llama.dynamo": ({"input_ids": IDS, "attention_mask": np.ones_like(IDS)}, 37),
    "llama.legacy": ({"input_ids": IDS, "attention_mask": np.ones_like(IDS)}, 37),
}


def exported(name):
    model = onnx.load(Path(FOLDER) / f"{name}.onnx")
    return Case(model, MODELS[name][0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_halves_compose(name, tmp_path):
    check_cut(exported(name), tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_a_patch_equals_an_edited_graph(name):
    check_patch(exported(name))


@pytest.mark.filterwarnings("ignore:the exporter has shared")
@pytest.mark.parametrize("name", MODELS)
def test_a_wider_feed_forward_layer(name, tmp_path):
    case, width = exported(name), MODELS[name][1]
    shapes = {key: x.shape for key, x in load(case).params.items() if width in x.shape}
    new = {
        key: rand(*(size + 8 * (size == width) for size in shape), seed=seed) / 4
        for seed, (key, shape) in enumerate(shapes.items())
    }
    check_resize(case, tmp_path, new)
