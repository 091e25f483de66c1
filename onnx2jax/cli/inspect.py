"""`onnx2jax inspect`."""

import argparse
from dataclasses import asdict

import jax

from onnx2jax.api.structure import Structure
from onnx2jax.api.summary import Summary, tree
from onnx2jax.cli import description, exits
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.inputs import completed_inputs
from onnx2jax.cli.loading import start_loading
from onnx2jax.ir import Limits, Options
from onnx2jax.kernels.native.library import library
from onnx2jax.passes.prepare import unchecked_module
from onnx2jax.reading.loading import read_model
from onnx2jax.reading.paths import find_paths
from onnx2jax.support.text import printable
from onnx2jax.tools.inspection.inventory import take_inventory
from onnx2jax.tools.inspection.optimization import describe_optimization
from onnx2jax.tools.inspection.tracing import trace


def run(args: argparse.Namespace, progress: Progress) -> Report:
    start_loading(args, progress)
    options = Options(limits=Limits.chosen(dict(args.limit)))
    file = read_model(args.model, options.limits)
    feeds, dimensions = completed_inputs(file, args, jax.ShapeDtypeStruct)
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
        "native_kernels": not library().absence,
    }
    text = description.describe(file, feeds, inventory, dimensions, traced, with_nodes=args.shapes)
    if args.tree:
        root = tree(file, unchecked_module(file, options), find_paths(file), traced.shapes)
        data["tree"], text = root.to_dict(), f"{Summary(root)}\n\n{text}"
    if remark := library().remark:
        text = f"{text}\n\n{printable(remark)}"
    if args.optimized and not inventory.unsupported:
        optimized = describe_optimization(Structure(file, options).runner.optimized)
        data["optimized"] = asdict(optimized)
        text = f"{text}\n\n{description.optimization(optimized)}"
    return Report(data, text, exits.NEGATIVE if runnable is False else 0)
