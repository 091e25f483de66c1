"""The examples of the pages on writing a pass and a kernel, and the tests that they show."""

import re
from pathlib import Path

from onnx2jax import passes
from onnx2jax.kernels import table
from onnx2jax.lowering import registry
from tests.verifying import verified


def examples(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    return names


def test_the_passes_work(monkeypatch):
    monkeypatch.setattr(registry, "_TABLE", dict(registry._TABLE))
    names = examples("writing-a-pass")
    added = [verified(names["mish"]), verified(names["soft_cap"])]
    monkeypatch.setattr(passes, "PIPELINE", [*added, *passes.PIPELINE])
    names["test_mish_is_recognised"]()
    names["test_soft_cap_is_recognised"]()


def test_the_kernel_works(monkeypatch):
    names = examples("writing-a-kernel")
    monkeypatch.setattr("onnx2jax.ops.math.products.PRODUCT", (names["ONE_COLUMN"], *table.PRODUCT))
    names["test_one_column_is_summed"]()
