"""Programs that others wrote for onnxruntime, with only the session class swapped."""

import importlib
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

import onnx2jax

pytestmark = pytest.mark.downloads

ROOT = Path(__file__).parents[1]
LINES = ["Every model is a function", "Invoice 20417 is paid", "Upside down"]


def page():
    """The last line is turned over, so that all three of RapidOCR's models have work to do."""
    image = Image.new("RGB", (640, 240), "white")
    for index, text in enumerate(LINES):
        line = Image.new("RGB", (640, 80), "white")
        ImageDraw.Draw(line).text((30, 18), text, "black", ImageFont.load_default(36))
        image.paste(line.rotate(180) if text == LINES[-1] else line, (0, 80 * index))
    return image


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="RapidOCR needs Python below 3.13")
def test_rapidocr_reads_the_same_text(monkeypatch):
    rapidocr = importlib.import_module("rapidocr_onnxruntime")
    want, _ = rapidocr.RapidOCR()(page())
    monkeypatch.setattr(rapidocr.utils.infer_engine, "InferenceSession", onnx2jax.InferenceSession)
    reader = rapidocr.RapidOCR()
    got, _ = reader(page())

    for engine in (reader.text_det.infer, reader.text_cls.infer, reader.text_rec.session):
        assert isinstance(engine.session, onnx2jax.InferenceSession)
    assert [text.replace(" ", "") for _, text, _ in got] == [x.replace(" ", "") for x in LINES]
    assert [(box, text) for box, text, _ in got] == [(box, text) for box, text, _ in want]
    np.testing.assert_allclose([x[2] for x in got], [x[2] for x in want], atol=1e-4)


def test_magika_identifies_the_same_types(monkeypatch, tmp_path):
    magika = importlib.import_module("magika")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr(zipfile.ZipInfo("LICENSE"), (ROOT / "LICENSE").read_text())
    picture = io.BytesIO()
    page().save(picture, "png")
    contents = {
        "python": (ROOT / "onnx2jax/api/model.py").read_bytes(),
        "markdown": (ROOT / "README.md").read_bytes(),
        "toml": (ROOT / "pyproject.toml").read_bytes(),
        "json": json.dumps([{"id": i, "name": f"item {i}"} for i in range(40)]).encode(),
        "png": picture.getvalue(),
        "zip": archive.getvalue(),
    }
    paths = [tmp_path / str(index) for index in range(len(contents))]
    for path, content in zip(paths, contents.values(), strict=True):
        path.write_bytes(content)

    want = magika.Magika().identify_paths(paths)
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnx2jax.InferenceSession)
    identifier = magika.Magika()
    got = identifier.identify_paths(paths)

    assert isinstance(identifier._onnx_session, onnx2jax.InferenceSession)
    assert [x.output.label for x in got] == [x.output.label for x in want] == list(contents)
    np.testing.assert_allclose([x.score for x in got], [x.score for x in want], atol=1e-4)
