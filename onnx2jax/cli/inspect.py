"""`onnx2jax inspect`."""

import argparse
from dataclasses import asdict

from onnx2jax.cli import arguments, exits
from onnx2jax.cli.console import Progress, Report

_EXAMPLES = """\
  onnx2jax inspect model.onnx
  onnx2jax inspect model.onnx --dim batch=8 --dim sequence=128 --shapes
  onnx2jax inspect model.onnx --optimized

It traces the model, but neither compiles nor runs it.
"""


def add_parser(commands: arguments.Commands) -> None:
    summary = "describe a model, and say whether it can run and be jitted"
    parser = arguments.add_command(commands, "inspect", summary, _EXAMPLES, run, compiles=False)
    arguments.add_input_arguments(parser, generates=False)
    parser.add_argument(
        "--shapes", action="store_true", help="list the shape of each node's result"
    )
    parser.add_argument(
        "--optimized",
        action="store_true",
        help="list the nodes after fusion, and what did not fuse",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from onnx2jax.api.structure import Structure
    from onnx2jax.cli import description
    from onnx2jax.cli.inputs import abstract_inputs
    from onnx2jax.cli.loading import start_loading
    from onnx2jax.ir import Limits, Options
    from onnx2jax.reading.loading import read_model
    from onnx2jax.tools.inspection.inventory import take_inventory
    from onnx2jax.tools.inspection.optimization import describe_optimization
    from onnx2jax.tools.inspection.tracing import trace

    start_loading(args, progress)
    options = Options(limits=Limits.chosen(dict(args.limit)))
    file = read_model(args.model, options.limits)
    feeds, dimensions = abstract_inputs(file, args)
    progress("tracing")
    inventory, traced = take_inventory(file), trace(file, feeds, options)
    runnable: bool | None = not inventory.unsupported
    if runnable and traced.failure:
        runnable = None if dimensions.assumed else False  # a guess that fails proves nothing
    data = {
        "runnable": runnable,
        **description.signature(file),
        **asdict(inventory),
        "dims": dimensions.sizes,
        "assumed_dims": dimensions.assumed,
        **asdict(traced),
    }
    text = description.describe(file, feeds, inventory, dimensions, traced, with_nodes=args.shapes)
    if args.optimized and not inventory.unsupported:
        optimized = describe_optimization(Structure(file, options).runner.optimized)
        data["optimized"] = asdict(optimized)
        text = f"{text}\n\n{description.optimization(optimized)}"
    return Report(data, text, exits.NEGATIVE if runnable is False else 0)
