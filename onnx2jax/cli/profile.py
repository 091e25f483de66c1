"""`onnx2jax profile`."""

import argparse
import json

from onnx2jax import files
from onnx2jax.cli import _arguments

_EXAMPLES = """\
  onnx2jax profile model.onnx --dim batch=8
  onnx2jax profile model.onnx --trace trace.json   # open it at ui.perfetto.dev
"""


def add_parser(commands: _arguments.Commands) -> None:
    summary = "show where a model spends its time and memory"
    parser = _arguments.add_command(commands, "profile", summary, _EXAMPLES)
    _arguments.add_input_arguments(parser)
    parser.add_argument("--trace", metavar="FILE", help="also write a timeline for Perfetto")
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    from onnx2jax.cli._inputs import gather_inputs

    if args.trace:
        files.refuse_to_overwrite(args.trace, args.model)
    model = _arguments.load_model(args)
    profile = model.profile(gather_inputs(model.inputs, args))
    print(json.dumps(profile.to_dict()) if args.json else profile)
    if args.trace:
        profile.save_trace(args.trace)
    return 0
