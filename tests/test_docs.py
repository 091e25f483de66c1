"""The manual's examples run as written, on a small model saved as model.onnx."""

import json
import re
from pathlib import Path

import onnx
import pytest

from tests import support_table
from tests.models import mlp

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Optax lags behind JAX's
@pytest.mark.parametrize("page", ["usage", "dynamic-shapes", "composing"])
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    assert blocks
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp().model, "model.onnx")
    exec("\n".join(blocks), {})


@pytest.mark.downloads
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path):
    cells = json.loads(path.read_text())["cells"]
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_support_table_matches_the_registry():
    assert support_table.PAGE.read_text() == support_table.updated_page()
