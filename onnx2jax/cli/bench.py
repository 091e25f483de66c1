"""`onnx2jax bench`."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from onnx2jax.cli import arguments, exits
from onnx2jax.cli.console import Progress, Report
from onnx2jax.support.text import printable, table

if TYPE_CHECKING:
    from onnx2jax.tools.comparison.benchmark import Result

_EXAMPLES = """\
  onnx2jax bench model.onnx --dim batch=8
  onnx2jax bench model.onnx --latency-only --rounds 30

It times onnxruntime and OpenVINO too, where they are installed, and compares their outputs.
"""


def add_parser(commands: arguments.Commands) -> None:
    summary = "time a model beside other runtimes"
    parser = arguments.add_command(commands, "bench", summary, _EXAMPLES, run)
    arguments.add_input_arguments(parser)
    arguments.add_tolerance_arguments(parser)
    parser.add_argument(
        "--rounds",
        type=arguments.positive,
        default=10,
        metavar="N",
        help="of timing (default: 10)",
    )
    parser.add_argument("--latency-only", action="store_true", help="skip first results and memory")


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from onnx2jax.api.model import parts
    from onnx2jax.cli.inputs import actual_inputs
    from onnx2jax.cli.loading import load_model, load_options
    from onnx2jax.reading.hub import local_path
    from onnx2jax.tools.comparison.agreement import Tolerance, compare
    from onnx2jax.tools.comparison.benchmark import benchmark, peak_flops

    model = load_model(args, progress)
    structure, _ = parts(model)
    feeds = actual_inputs(structure.file, args)
    compared = not structure.module.is_random
    tolerance = Tolerance.for_model(structure.file, args.rtol, args.atol)

    def check(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        for spec, got, want in zip(model.outputs, ours, theirs, strict=False):
            if compared and (difference := compare(got, want, tolerance).difference):
                raise AssertionError(f"in {spec.name!r}, {difference}")

    progress("compiling and timing")
    result = benchmark(
        model,
        str(local_path(args.model)),
        feeds,
        check,
        rounds=args.rounds,
        startup=not args.latency_only,
        **load_options(args),
    )
    progress("measuring this machine's peak")
    peak = peak_flops()
    data = {**asdict(result), "outputs_compared": compared, "peak_flops_per_second": peak}
    text = "\n".join([_table(result), *map(printable, _remarks(result, peak, compared))])
    return Report(data, text, exits.NEGATIVE if result.mismatches else 0)


def _table(result: "Result") -> str:
    from onnx2jax.tools.comparison.benchmark import OURS

    rows = [
        (
            f"{seconds * 1e3:.3f}",
            f"{seconds / result.seconds[OURS]:.2f}",
            f"{result.flops / seconds / 1e9:.0f}",
            f"{first:.2f}" if (first := result.first_result_seconds.get(name)) else "",
            f"{size / 1e6:.0f}" if (size := result.peak_bytes.get(name)) else "",
            name,
        )
        for name, seconds in result.seconds.items()
    ]
    return table(("ms", "time / ours", "GFLOP/s", "first result, s", "peak MB", "runtime"), rows, 5)


def _remarks(result: "Result", peak: float, compared: bool) -> Iterator[str]:
    yield f"this machine's matrix products peak at {peak / 1e9:.0f} GFLOP/s"
    if result.cached_first_result_seconds:
        yield f"first result from the persistent cache: {result.cached_first_result_seconds:.2f} s"
    for name, cause in result.failures.items():
        yield f"{name} cannot run this model: {cause}"
    for name, cause in result.mismatches.items():
        yield f"{name} gives other outputs: {cause}"
    if len(result.seconds) == 1 and not result.failures:
        yield "no peer is installed. Run `pip install onnxruntime` to compare."
    elif not compared:
        yield "the model draws random numbers, so outputs were not compared. Use `onnx2jax check`."
