"""`onnx2jax profile`."""

import argparse

from onnx2jax.cli import arguments
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_with_inputs
from onnx2jax.support import files


def run(args: argparse.Namespace, progress: Progress) -> Report:
    if args.trace is not None:
        files.check_output(args.trace, *arguments.files_read(args))
    model, _, feeds = load_with_inputs(args, progress)
    progress("compiling and profiling")
    profile = model.profile(feeds)
    if args.trace:
        profile.save_trace(args.trace)
    return Report(profile.to_dict(), str(profile))
