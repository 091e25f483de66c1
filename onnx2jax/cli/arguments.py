"""The arguments that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from onnx2jax.cli import exits
from onnx2jax.cli.console import Progress, Report

Commands: TypeAlias = "argparse._SubParsersAction[Any]"  # noqa: SLF001


def add_command(
    commands: Commands,
    name: str,
    summary: str,
    examples: str,
    command: Callable[[argparse.Namespace, Progress], Report],
    *,
    compiles: bool = True,
) -> argparse.ArgumentParser:
    """A command that takes a model."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"examples:\n{examples}\n{exits.HELP}",
    )
    parser.set_defaults(command=command)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or hf://org/repo/file.onnx")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_argument_group("loading").add_argument
    add(
        "--limit",
        action="append",
        default=[],
        type=assignment("subgraph_depth=64", count),
        metavar="NAME=VALUE",
        help="change one of the limits past which a model is refused",
    )
    if compiles:
        add(
            "--conv",
            choices=("auto", "lax", "im2col"),
            default="auto",
            help="how to compute convolutions (default: auto)",
        )
        add(
            "--precision",
            choices=("highest", "fast", "bfloat16"),
            default="highest",
            help="of matrix products and convolutions (default: highest)",
        )
        add("--cache-dir", metavar="FOLDER", help="keep compiled programs here, for later runs")
    return parser


def add_input_arguments(parser: argparse.ArgumentParser, *, generates: bool = True) -> None:
    add = parser.add_argument_group("inputs", "Those not given are made up.").add_argument
    add(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy or .pb file for one input; a .npz, .json or test_data_set folder of several",
    )
    add(
        "--value",
        action="append",
        default=[],
        type=assignment("sr=16000", str),
        metavar="NAME=JSON",
        help="one input's value, as in sr=16000 or 'ids=[[1, 2]]'",
    )
    add(
        "--dim",
        action="append",
        default=[],
        type=assignment("batch=8", count),
        metavar="NAME=SIZE",
        help="the size of a dynamic dimension; INPUT:AXIS names any axis",
    )
    if generates:
        add("--seed", type=count, default=0, metavar="N", help="for made-up values (default: 0)")


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    rule = "Floats agree if |ours - theirs| <= ATOL + RTOL * |theirs|. All else must be equal."
    add = parser.add_argument_group("tolerance", rule).add_argument
    add("--rtol", type=_tolerance, help="(default: 0.001, or more for half precision)")
    add("--atol", type=_tolerance, help="(default: RTOL times the scale of each tensor)")


def files_read(args: argparse.Namespace) -> list[str]:
    return [args.model, *(split_input(argument)[1] for argument in args.input)]


def split_input(argument: str) -> tuple[str, str]:
    """[NAME=]FILE as a name, which may be empty, and a path."""
    name, named, path = argument.partition("=")
    return (name, path) if named and not os.path.exists(argument) else ("", argument)


def assignment(example: str, parse: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parsed(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        if not name or not equals or not value:
            raise argparse.ArgumentTypeError(
                f"expected a name and a value, as in {example}, but got {text!r}"
            )
        return name, parse(value)

    return parsed


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"expected a whole number below 10^18, but got {text!r}")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise argparse.ArgumentTypeError("expected a positive number, but got 0")
    return int(text)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, as in 1e-4, but got {text!r}")
