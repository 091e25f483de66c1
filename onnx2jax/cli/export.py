"""`onnx2jax export`."""

import argparse

from onnx2jax.cli import arguments
from onnx2jax.cli.console import Progress, Report
from onnx2jax.support import files
from onnx2jax.support.text import in_bytes

_EXAMPLES = """\
  onnx2jax export model.onnx -o model.jax
  onnx2jax export yolo.onnx -o yolo.jax --dim height=320 --dim width=320 --platform cuda

To run the result with JAX alone:
  jax.export.deserialize(bytearray(open("model.jax", "rb").read())).call(x)
"""


def add_parser(commands: arguments.Commands) -> None:
    summary = "write a model as StableHLO that runs with JAX alone"
    parser = arguments.add_command(commands, "export", summary, _EXAMPLES, run)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=arguments.assignment("batch=8", str.strip),
        metavar="NAME=SIZE",
        help="fix a dimension to a size, or to a multiple such as 32*k; the rest stay symbolic",
    )
    parser.add_argument(
        "--platform",
        action="append",
        choices=("cpu", "cuda", "rocm", "tpu"),
        help="a platform to lower for; may be repeated (default: this machine's)",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    files.check_output(args.output, args.model)

    from onnx2jax.cli.loading import load_model

    model = load_model(args, progress)
    progress("exporting")
    exported = model.export(dims=dict(args.dim), platforms=args.platform)
    data = exported.serialize()
    with files.replacing(args.output) as file:
        file.write(data)
    names = [*(spec.name for spec in model.inputs), "rng_key"]
    inputs = {name: aval.str_short() for name, aval in zip(names, exported.in_avals, strict=False)}
    report = {"file": args.output, "bytes": len(data), "platforms": exported.platforms}
    lines = [
        f"wrote {args.output!r}: {in_bytes(len(data))}, for {', '.join(exported.platforms)}",
        *(f"input {name!r}: {text}" for name, text in inputs.items()),
    ]
    return Report({**report, "inputs": inputs}, "\n".join(lines))
