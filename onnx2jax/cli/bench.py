"""`onnx2jax bench`."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from onnx2jax.cli import _arguments
from onnx2jax.text import printable, table

_EXAMPLES = """\
  onnx2jax bench model.onnx --dim batch=8

It compares with onnxruntime and OpenVINO, where they are installed. The exit code is 1 if a
peer's outputs differ from ours.
"""


def add_parser(commands: _arguments.Commands) -> None:
    summary = "time a model beside other runtimes"
    parser = _arguments.add_command(commands, "bench", summary, _EXAMPLES)
    _arguments.add_input_arguments(parser)
    parser.add_argument(
        "--rounds", type=_arguments.positive, default=10, help="of timing (default: 10)"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-3,
        help="the error allowed in an output, relative to its largest value (default: 0.001)",
    )
    parser.add_argument("--latency-only", action="store_true", help="skip first results and memory")
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    from onnx2jax.cli._inputs import gather_inputs
    from onnx2jax.comparison.benchmark import OURS, benchmark, peak_flops
    from onnx2jax.graph.hub import local_path

    model = _arguments.load_model(args)
    feeds = model._engine.signature.bind((gather_inputs(model.inputs, args),), {})
    del model
    print("compiling and timing...", file=sys.stderr)
    result = benchmark(
        str(local_path(args.model)),
        feeds,
        partial(_check, args.tolerance),
        rounds=args.rounds,
        startup=not args.latency_only,
        conv=args.conv,
        precision=args.precision,
    )
    peak = peak_flops()
    if args.json:
        print(json.dumps({**asdict(result), "peak_flops_per_second": peak}))
        return int(bool(result.mismatches))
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
    print(table(("ms", "time / ours", "GFLOP/s", "first result, s", "peak MB", "runtime"), rows, 5))
    print(f"this machine's matrix products peak at {peak / 1e9:.0f} GFLOP/s")
    if result.cached_first_result_seconds:
        print(f"first result from the persistent cache: {result.cached_first_result_seconds:.2f} s")
    for name, cause in result.failures.items():
        print(f"{name} cannot run this model: {printable(cause)}")
    for name, cause in result.mismatches.items():
        print(f"{name} gives other outputs: {printable(cause)}")
    if len(rows) == 1 and not result.failures:
        print("no peer is installed. Run `pip install onnxruntime` to compare.")
    return int(bool(result.mismatches))


def _check(tolerance: float, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    import jax
    import numpy as np

    got, want = jax.tree.leaves(ours), jax.tree.leaves(theirs)
    np.testing.assert_equal(len(got), len(want), "the number of tensors")
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        np.testing.assert_equal(a.shape, b.shape, "a shape")
        if b.dtype.kind == "f":
            largest = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(a, b)
