"""`onnx2jax profile`."""

import argparse

from onnx2jax.cli import arguments
from onnx2jax.cli.console import Progress, Report
from onnx2jax.support import files

_EXAMPLES = """\
  onnx2jax profile model.onnx --dim batch=8
  onnx2jax profile model.onnx --trace trace.json   # open it at ui.perfetto.dev
"""


def add_parser(commands: arguments.Commands) -> None:
    summary = "show where a model spends its time and memory"
    parser = arguments.add_command(commands, "profile", summary, _EXAMPLES, run)
    arguments.add_input_arguments(parser)
    parser.add_argument("--trace", metavar="FILE", help="also write a timeline for Perfetto")


def run(args: argparse.Namespace, progress: Progress) -> Report:
    if args.trace is not None:
        files.check_output(args.trace, *arguments.files_read(args))

    from onnx2jax.api.model import parts
    from onnx2jax.cli.inputs import actual_inputs
    from onnx2jax.cli.loading import load_model

    model = load_model(args, progress)
    structure, _ = parts(model)
    feeds = actual_inputs(structure.file, args)
    progress("compiling and profiling")
    profile = model.profile(feeds)
    if args.trace:
        profile.save_trace(args.trace)
    return Report(profile.to_dict(), str(profile))
