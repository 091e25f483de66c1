"""The parser of the whole command line. It imports no command, so --help needs no JAX."""

import argparse
from typing import Any, NoReturn

import onnx2jax
from onnx2jax.cli import arguments, exits
from onnx2jax.cli.arguments import assignment, count, positive, repeated

# The examples at the end of each --help.
_OVERVIEW = """\
  onnx2jax inspect model.onnx
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
  onnx2jax check model.onnx --dim batch=8
  onnx2jax run --help
"""
_INSPECT = """\
  onnx2jax inspect model.onnx
  onnx2jax inspect model.onnx --dim batch=8 --dim sequence=128 --shapes
  onnx2jax inspect model.onnx --tree
  onnx2jax inspect model.onnx --optimized

It traces the model, but neither compiles nor runs it.
"""
_RUN = """\
  onnx2jax run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
"""
_CHECK = """\
  onnx2jax check model.onnx --dim batch=8
  onnx2jax check model.onnx --input inputs.npz --rtol 1e-5 --atol 1e-6

On a mismatch, it names the first node that diverges. Real inputs show more than made-up ones.
"""
_PROFILE = """\
  onnx2jax profile model.onnx --dim batch=8
  onnx2jax profile model.onnx --trace trace.json   # open it at ui.perfetto.dev
"""
_BENCH = """\
  onnx2jax bench model.onnx --dim batch=8
  onnx2jax bench model.onnx --latency-only --rounds 30

It times onnxruntime and OpenVINO too, where they are installed, and compares their outputs.
"""
_GENERATE = """\
  onnx2jax generate model.onnx "The capital of France is" --tokenizer tokenizer.json
  onnx2jax generate model.onnx "Once upon" --temperature 0.8 --top-p 0.9 --stop "<|endoftext|>"
"""
_EXPORT = """\
  onnx2jax export model.onnx -o model.jax
  onnx2jax export yolo.onnx -o yolo.jax --dim height=320 --dim width=320 --platform cuda

To run the result with JAX alone:
  jax.export.deserialize(bytearray(open("model.jax", "rb").read())).call(x)
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation would stop working when a flag is added.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise exits.UsageError(f"{message}\nSee `{self.prog} --help`.")


class _Version(argparse.Action):
    """Unlike argparse's own, it reads the package's metadata only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        try:
            print("onnx2jax", onnx2jax.__version__)  # type: ignore[attr-defined]
        except ImportError:
            print("onnx2jax, from a source tree that is not installed")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    summary = "Run ONNX models as JAX functions."
    parser = _Parser(prog="onnx2jax", description=summary, epilog=_epilog(_OVERVIEW))
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, add_flags, examples) in _COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        epilog = _epilog(examples)
        command = commands.add_parser(name, help=summary, description=sentence, epilog=epilog)
        command.set_defaults(command=name)
        runs = name not in ("inspect", "export")
        arguments.add_model(command, compiles=name != "inspect", runs=runs)
        add_flags(command)
    return parser


def _epilog(examples: str) -> str:
    return f"examples:\n{examples}\n{exits.HELP}"


def _inspect(parser: argparse.ArgumentParser) -> None:
    arguments.add_inputs(parser, generates=False)
    add = parser.add_argument
    add("--shapes", action="store_true", help="list the shape of each node's result")
    about = "show the source model's modules, with their operators, tensors and params"
    add("--tree", action="store_true", help=about)
    about = "list the nodes after fusion, and what did not fuse"
    add("--optimized", action="store_true", help=about)


def _run(parser: argparse.ArgumentParser) -> None:
    arguments.add_inputs(parser)
    about = "write the outputs to a .npz file, or a single one to .npy"
    parser.add_argument("-o", "--save", metavar="FILE", help=about)


def _check(parser: argparse.ArgumentParser) -> None:
    arguments.add_inputs(parser)
    arguments.add_tolerances(parser)


def _profile(parser: argparse.ArgumentParser) -> None:
    arguments.add_inputs(parser)
    parser.add_argument("--trace", metavar="FILE", help="also write a timeline for Perfetto")


def _bench(parser: argparse.ArgumentParser) -> None:
    _check(parser)
    add = parser.add_argument
    add("--rounds", type=positive, default=10, metavar="N", help="of timing (default: 10)")
    add("--latency-only", action="store_true", help="skip first results and memory")


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="the text to continue")
    about = "a tokenizer.json file or its hf:// address (default: the one that comes with MODEL)"
    add("--tokenizer", metavar="FILE", help=about)
    add("-n", "--max-new-tokens", type=count, default=32, metavar="N", help="(default: 32)")
    add("--temperature", type=float, metavar="T", help="sample at this temperature")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    about = "sample from the likeliest tokens that add up to P"
    add("--top-p", type=float, metavar="P", help=about)
    add("--seed", type=int, help="for sampling (default: a new one each time)")
    about = "make the tokens of the text so far less likely, if it is above 1"
    add("--repetition-penalty", type=float, metavar="R", help=about)
    repeated(add, "--stop", "TOKEN", "a token that ends the text")
    add("--stop-at-eos", action="store_true", help="end at the model's end-of-text token")
    about = "send PROMPT as a message through the model's chat template, and print the reply"
    add("--chat", action="store_true", help=about)


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", required=True, help="the file to write")
    about = "fix a dimension to a size, or to a multiple such as 32*k; the rest stay symbolic"
    repeated(add, "--dim", "NAME=SIZE", about, assignment("batch=8", str.strip))
    about = "a platform to lower for; may be repeated (default: this machine's)"
    add("--platform", action="append", choices=("cpu", "cuda", "rocm", "tpu"), help=about)


# Each command is the function `run` in the module of its name.
_COMMANDS = {
    "inspect": (
        "describe a model, and say whether it can run, be jitted and be padded",
        _inspect,
        _INSPECT,
    ),
    "run": ("run a model and print its outputs", _run, _RUN),
    "check": ("compare a model's outputs with onnxruntime's", _check, _CHECK),
    "profile": ("show where a model spends its time and memory", _profile, _PROFILE),
    "bench": ("time a model beside other runtimes", _bench, _BENCH),
    "generate": ("continue a text with a language model", _generate, _GENERATE),
    "export": ("write a model as StableHLO that runs with JAX alone", _export, _EXPORT),
}
