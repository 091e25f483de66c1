"""The parser of the whole command line."""

import argparse
from typing import Any, NoReturn

import onnx2jax
from onnx2jax.cli import bench, check, exits, export, generate, inspect, profile, run

_COMMANDS = (inspect, run, check, profile, bench, generate, export)
_EXAMPLES = """\
examples:
  onnx2jax inspect model.onnx
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
  onnx2jax check model.onnx --dim batch=8
  onnx2jax run --help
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
    parser = _Parser(
        prog="onnx2jax",
        description="Run ONNX models as JAX functions.",
        epilog=f"{_EXAMPLES}\n{exits.HELP}",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser
