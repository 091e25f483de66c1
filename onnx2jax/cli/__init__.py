"""The command line: one module for each command, which imports JAX only once it runs."""

import argparse
import sys
from collections.abc import Sequence

from onnx2jax.cli import bench, export, generate, profile, run
from onnx2jax.errors import Onnx2JaxError

_COMMANDS = (run, profile, bench, generate, export)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("onnx2jax", description="Run ONNX models as JAX functions.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.command(args))
    except Onnx2JaxError as error:
        print(f"onnx2jax: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
