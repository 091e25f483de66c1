import json
from typing import NamedTuple

import onnx
import pytest

from onnx2jax.cli import main
from onnx2jax.lowering import registry


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs `onnx2jax COMMAND model.onnx ARGS...` in an empty folder, on a case if one is given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_TABLE", _copy_of_registry())

    def run(command, case, *args):
        if case is not None:
            onnx.save(case.model, "model.onnx")
        return Result(main([command, "model.onnx", *args]), *capfd.readouterr())

    return run


def _copy_of_registry():
    """So that an operator that one test registers is gone for the next."""
    import onnx2jax.ops  # noqa: F401

    return dict(registry._TABLE)
