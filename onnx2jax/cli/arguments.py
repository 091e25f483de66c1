"""The arguments that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

#: The `add_argument` of a parser, or of one of its groups.
Add: TypeAlias = Callable[..., object]


def add_model(parser: argparse.ArgumentParser, *, compiles: bool, runs: bool) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or hf://org/repo/file.onnx")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_argument_group("loading").add_argument
    about = "change one of the limits past which a model is refused"
    repeated(add, "--limit", "NAME=VALUE", about, assignment("subgraph_depth=64", count))
    if compiles:
        _choice(add, "--kernels", ("auto", "xla", "native"), "whether to use the C++ CPU kernels")
        _choice(add, "--conv", ("auto", "lax", "im2col"), "how to compute convolutions")
        precisions = ("highest", "fast", "bfloat16")
        _choice(add, "--precision", precisions, "of matrix products and convolutions")
        add("--cache-dir", metavar="FOLDER", help="keep compiled programs here, for later runs")
    if runs:
        about = "whether a program is compiled for a bucket of sizes, as load's shapes= chooses"
        _choice(add, "--padding", ("auto", "exact", "padded"), about)
    else:
        parser.set_defaults(padding="auto")


def add_inputs(parser: argparse.ArgumentParser, *, generates: bool = True) -> None:
    add = parser.add_argument_group("inputs", "Those not given are made up.").add_argument
    about = "a .npy or .pb file for one input; a .npz, .json or test_data_set folder of several"
    repeated(add, "-i --input", "[NAME=]FILE", about)
    about = "one input's value, as in sr=16000 or 'ids=[[1, 2]]'"
    repeated(add, "--value", "NAME=JSON", about, assignment("sr=16000", str))
    about = "the size of a dynamic dimension; INPUT:AXIS names any axis"
    repeated(add, "--dim", "NAME=SIZE", about, assignment("batch=8", count))
    if generates:
        add("--seed", type=count, default=0, metavar="N", help="for made-up values (default: 0)")


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    rule = "Floats agree if |ours - theirs| <= ATOL + RTOL * |theirs|. All else must be equal."
    add = parser.add_argument_group("tolerance", rule).add_argument
    add("--rtol", type=_tolerance, help="(default: 0.001, or more for half precision)")
    add("--atol", type=_tolerance, help="(default: RTOL times the scale of each tensor)")


def repeated(add: Add, flags: str, form: str, about: str, parse: Any = str) -> None:
    """A flag that may be given many times, and whose values make a list."""
    add(*flags.split(), action="append", default=[], type=parse, metavar=form, help=about)


def _choice(add: Add, flag: str, choices: tuple[str, ...], about: str) -> None:
    add(flag, choices=choices, default=choices[0], help=f"{about} (default: {choices[0]})")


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
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, as in 1e-4, but got {text!r}")
