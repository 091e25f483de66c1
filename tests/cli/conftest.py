from typing import NamedTuple

import onnx
import pytest

from onnx2jax.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `onnx2jax COMMAND model.onnx ARGS...` on a case, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(command, case, *args):
        onnx.save(case.model, "model.onnx")
        return Result(main([command, "model.onnx", *args]), *capsys.readouterr())

    return run
