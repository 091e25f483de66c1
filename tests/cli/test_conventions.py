"""What all commands share: JSON, exit codes, help, progress, and a safe terminal."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import pytest

from onnx2jax import register_op
from onnx2jax.cli import console, loading, main
from onnx2jax.cli.parser import build_parser
from tests.kit import bools, f32, make, node, rand, rename
from tests.models import encoder, mlp

COMMANDS = {
    **dict.fromkeys(["inspect", "run", "check", "profile", "bench"], ()),
    "export": ("-o", "out.jax"),
}
ESCAPE = "\x1b[2J"


@pytest.mark.parametrize("argument", ["--help", "--version", "check --help", "inspect"])
def test_help_version_and_usage_errors_import_nothing_heavy(argument):
    command = [sys.executable, "-X", "importtime", "-m", "onnx2jax", *argument.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if argument == "inspect" else 0)
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "onnx", "onnxruntime"}


@pytest.mark.parametrize("command", [*COMMANDS, "generate", "--help"])
def test_help_has_examples_that_parse_and_the_exit_codes(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    examples = [x for x in text.splitlines() if x.startswith("  onnx2jax ") and "--help" not in x]
    assert examples
    assert "exit codes:" in text
    for example in examples:
        build_parser().parse_args(shlex.split(example, comments=True)[1:])


@pytest.mark.parametrize("command", COMMANDS)
def test_errors_are_json_too(cli, command):
    Path("model.onnx").write_text("<html>")
    result = cli(command, None, *COMMANDS[command], "--json")
    assert (result.code, result.json["error"]["type"]) == (3, "LoadError")
    assert result.json["error"]["message"] in result.err
    result = cli(command, None, *COMMANDS[command], "--json", "--dim", "batch")
    assert (result.code, result.json["error"]["type"]) == (2, "UsageError")


def test_what_a_library_prints_stays_out_of_the_json(cli):
    register_op("Abs")(lambda x: print("chatter") or abs(x))
    result = cli("inspect", node("Abs", {"x": rand(2)}), "--json")
    assert (result.json["runnable"], "chatter" in result.err) == (True, True)


def test_json_spells_out_nan_and_infinity(cli):
    result = cli("run", node("Log", {"x": f32([0, 0, 0])}), "--json", "--value", "x=[-1, 0, 1]")
    assert result.json["outputs"]["y"]["first_values"] == ["NaN", "-Infinity", 0]


@pytest.mark.parametrize(
    ("case", "arguments", "code", "message"),
    [
        (make(17, "y = custom.Mystery(x)", {"x": rand(2)}), [], 4, "has no lowering"),
        (encoder(), ["--dim", "sequence=17"], 4, "node 'sum'"),
        (mlp(), ["--dim", f"batch={10**17}"], 2, "does not fit in memory"),
        (mlp(), ["--limit", "depth=1"], 2, "there is no limit 'depth'"),
        (mlp(), ["--limit", "subgraph_depth=-1"], 2, "expected a whole number"),
    ],
)
def test_exit_codes(cli, case, arguments, code, message):
    result = cli("run", case, *arguments)
    assert (result.code, result.out) == (code, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("onnxruntime", ["check", "model.onnx"]),
        ("tokenizers", ["generate", "model.onnx", "Once"]),
        ("huggingface_hub", ["inspect", "hf://org/repo/model.onnx"]),
        ("huggingface_hub", ["generate", "hf://org/repo/model.onnx", "Once"]),
    ],
)
def test_a_missing_package_is_named(package, arguments, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(arguments) == 5
    assert f"pip install {package}" in capsys.readouterr().err


def test_generate_blames_the_model_before_its_tokenizer(cli, monkeypatch):
    result = cli("generate", None, "Once")
    assert (result.code, "cannot read 'model.onnx'" in result.err) == (3, True)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert cli("generate", mlp(), "Once", "--tokenizer", "hf://org/repo/tokenizer.json").code == 5


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupt_an_extension():
    try:
        press_ctrl_c()
    except KeyboardInterrupt:
        sys.excepthook(*sys.exc_info())
    raise ImportError("initialization failed")


def interrupt_a_finalizer():
    type("Garbage", (), {"__del__": lambda self: press_ctrl_c()})()
    for _ in range(6000):
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (press_ctrl_c, 130),
        (interrupt_an_extension, 130),
        (interrupt_a_finalizer, 130),
        (lambda: bytearray(2**62), 4),
        (lambda: {}["bug"], 70),
    ],
)
def test_only_a_bug_shows_a_traceback(cli, monkeypatch, failure, code):
    monkeypatch.setattr(loading, "load", lambda *args, **options: failure())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        result = cli("run", mlp(), "--json")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (result.code, list(result.json)) == (code, ["error"])
    assert ("Traceback" in result.err) == (code == 70)


@pytest.mark.parametrize("command", ["inspect", "run"])
def test_a_limit_is_set_by_its_flag(cli, command):
    body = """y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
                         else_branch = e () => (float[2] b) { b = Abs(x) }>"""
    case = make(17, body, {"x": rand(2), "c": bools(True)})
    result = cli(command, case, "--limit", "subgraph_depth=0")
    assert (result.code, "--limit subgraph_depth=1" in result.err) == (3, True)
    assert cli(command, case, "--limit", "subgraph_depth=1").code == 0


def test_a_closed_pipe_ends_quietly(tmp_path):
    onnx.save(mlp().model, tmp_path / "model.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "onnx2jax", "inspect", str(tmp_path / "model.onnx")]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141
    assert "Error" not in done.stderr


@pytest.mark.parametrize("command", ["inspect", "run", "check", "profile", "export"])
@pytest.mark.parametrize("supported", [True, False])
def test_names_cannot_steer_the_terminal(cli, command, supported):
    case = rename(node("Abs", {"x": rand(2)}), {"x": f"x{ESCAPE}", "y": f"y{ESCAPE}"})
    model = case.model
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"n{ESCAPE}"
    model.producer_name = ESCAPE
    onnx.helper.set_model_props(model, {ESCAPE: ESCAPE})
    model.graph.node[0].op_type += "" if supported else ESCAPE
    _, out, err = cli(command, case, *COMMANDS[command])
    assert "\x1b" not in out + err
    assert "\\x1b[2J" in out + err


def test_progress_announces_only_slow_steps(monkeypatch):
    notes, announced = [], threading.Event()
    monkeypatch.setattr(console, "note", lambda text: (notes.append(text), announced.set()))
    with console.Progress() as progress:
        progress("quick")
        progress.end()
        monkeypatch.setattr(console, "_QUIET_SECONDS", 0)
        progress("compiling")
        assert announced.wait(60)
    assert notes == ["compiling..."]
