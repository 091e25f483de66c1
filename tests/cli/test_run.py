import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.kit import assert_matches, expected, rename
from tests.models import encoder, mlp


def test_generates_inputs_and_prints_outputs_and_times(cli):
    code, out, _ = cli("run", encoder(), "--dim", "batch=8", "--dim", "sequence=5")
    assert code == 0
    for part in ("hidden: float32[8, 5, 4] [", "best: int64[8, 5] [", "compile ", " ms on cpu"):
        assert part in out


@pytest.mark.parametrize(
    "arguments",
    [["-i", "both.npz"], ["-i", "mask=b.npy", "-i", "a.npy"], ["-i", "a.npy", "-i", "b.npy"]],
)
def test_reads_inputs_and_saves_outputs(cli, arguments):
    case = rename(encoder(), {"best": "file"})
    np.savez("both.npz", **case.feeds)
    np.save("a.npy", case.feeds["ids"])
    np.save("b.npy", case.feeds["mask"])
    assert cli("run", case, *arguments, "--save", "out.npz").code == 0
    with np.load("out.npz") as saved:
        assert_matches(case, [saved["hidden"], saved["file"]], expected(case))


def test_json_describes_the_outputs(cli):
    report = json.loads(cli("run", mlp(), "--json", "--dim", "x:0=2").out)
    assert report["outputs"]["y"]["shape"] == [2, 3]
    assert len(report["outputs"]["y"]["first_values"]) == 6


def test_generated_input_takes_its_sizes_from_the_files(cli):
    np.save("ids.npy", np.ones((3, 7), np.int64))
    assert "mask: int64[3, 7]" in cli("run", encoder(), "-i", "ids.npy").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "bach=2"], "Did you mean 'batch'?"),
        (["-i", "absent.npy"], "cannot read 'absent.npy'"),
        (["-i", "model.onnx"], "not a .npy or .npz file"),
        (["--save", "absent/out.npz"], "cannot write 'absent/out.npz'"),
        (["--save", "model.onnx"], "Name a .npz file"),
    ],
)
def test_mistakes_get_a_message_and_leave_no_file(cli, arguments, message):
    code, _, err = cli("run", mlp(), *arguments)
    assert code == 1
    assert message in err
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "onnx2jax", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "examples:" in done.stdout
    assert "jaxlib" not in done.stderr
