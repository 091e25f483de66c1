"""`onnx2jax export`."""

import argparse
import json

from onnx2jax import files
from onnx2jax.cli import _arguments
from onnx2jax.errors import InputError

_EXAMPLES = """\
  onnx2jax export model.onnx -o model.jax
  onnx2jax export yolo.onnx -o yolo.jax --dim height=320 --dim width=320 --platform cuda

To run the result with JAX alone:
  jax.export.deserialize(bytearray(open("model.jax", "rb").read())).call(x)
"""


def add_parser(commands: _arguments.Commands) -> None:
    summary = "write a model as StableHLO that runs with JAX alone"
    parser = _arguments.add_command(commands, "export", summary, _EXAMPLES)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="fix a dimension to a size, or to a multiple such as 32*k; the rest stay symbolic",
    )
    parser.add_argument(
        "--platform",
        action="append",
        choices=("cpu", "cuda", "rocm", "tpu"),
        help="a platform to lower for; may be repeated (default: this machine's)",
    )
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    dims = dict(text.rpartition("=")[::2] for text in args.dim)
    if "" in dims:
        raise InputError(f"--dim takes NAME=SIZE, as in batch=8, but got {dims['']!r}.")
    files.refuse_to_overwrite(args.output, args.model)
    model = _arguments.load_model(args)
    exported = model.export(dims=dims, platforms=args.platform)
    try:
        data = exported.serialize()
    except ImportError as error:
        raise InputError(
            "writing StableHLO needs flatbuffers. Run `pip install flatbuffers`."
        ) from error
    with files.replacing(args.output) as file:
        file.write(data)
    names = [*(spec.name for spec in model.inputs), "rng_key"]
    inputs = {name: aval.str_short() for name, aval in zip(names, exported.in_avals, strict=False)}
    if args.json:
        report = {"file": args.output, "bytes": len(data), "platforms": exported.platforms}
        print(json.dumps({**report, "inputs": inputs}))
        return 0
    print(f"wrote {args.output}: {len(data) / 1e6:.1f} MB, for {', '.join(exported.platforms)}")
    for name, text in inputs.items():
        print(f"input {name!r}: {text}")
    return 0
