"""The arguments that several commands share."""

import argparse
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from onnx2jax.model import Model

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, summary: str, examples: str
) -> argparse.ArgumentParser:
    """A command that takes a model."""
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would stop working when a flag is added
    )
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or hf://org/repo/file.onnx")
    parser.add_argument(
        "--conv",
        choices=("auto", "lax", "im2col"),
        default="auto",
        help="how to compute convolutions (default: auto)",
    )
    parser.add_argument(
        "--precision",
        choices=("highest", "fast", "bfloat16"),
        default="highest",
        help="of matrix products and convolutions (default: highest)",
    )
    parser.add_argument(
        "--cache-dir", metavar="FOLDER", help="keep compiled programs here, for later runs"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file for one input, or a .npz file of several; the rest are generated",
    )
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dimension,
        metavar="NAME=SIZE",
        help="the size of a dynamic dimension in generated inputs; INPUT:AXIS names any axis",
    )
    parser.add_argument("--seed", type=_count, default=0, help="for generated inputs (default: 0)")


def load_model(args: argparse.Namespace) -> "Model":
    from onnx2jax.loader import load
    from onnx2jax.persistent_cache import enable_persistent_cache

    if args.cache_dir:
        enable_persistent_cache(args.cache_dir)
    return load(args.model, conv=args.conv, precision=args.precision)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, but got {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, but got {text!r}")
    return int(text)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, as in batch=8, but got {text!r}")
    return name, int(size)
