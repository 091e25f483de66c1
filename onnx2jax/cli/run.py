"""`onnx2jax run`."""

import argparse
import time

import jax

from onnx2jax.cli import arguments, arrays
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_with_inputs
from onnx2jax.errors import InputError
from onnx2jax.support import files
from onnx2jax.support.text import printable


def run(args: argparse.Namespace, progress: Progress) -> Report:
    if args.save is not None:
        if not args.save.lower().endswith((".npy", ".npz")):
            raise InputError(
                f"cannot save to {args.save!r}. Name a .npz file, or .npy for one output."
            )
        files.check_output(args.save, *arguments.files_read(args))
    model, structure, feeds = load_with_inputs(args, progress)
    # With one key, both calls draw the same numbers, and so meet the same shapes.
    key = jax.random.key(args.seed % 2**32) if structure.module.is_random else None
    progress("compiling")
    started = time.perf_counter()
    jax.block_until_ready(model(feeds, rng_key=key))
    compiled = time.perf_counter()
    progress("running")
    results = jax.block_until_ready(model(feeds, rng_key=key))
    seconds = time.perf_counter() - compiled
    compiling = max(compiled - started - seconds, 0.0)

    given, outputs = arrays.flattened(feeds), arrays.flattened(results)
    if args.save:
        arrays.save(outputs, args.save)
    data = {
        "inputs": arrays.summaries(given),
        "outputs": arrays.summaries(outputs),
        "compile_seconds": compiling,
        "run_seconds": seconds,
        "platform": jax.default_backend(),
    }
    lines = [
        *(f"input  {arrays.line(*item)}" for item in given.items()),
        *(f"output {arrays.line(*item)}" for item in outputs.items()),
        *(f"output {name}: empty" for name, x in results.items() if not jax.tree.leaves(x)),
        f"compile {compiling:.2f} s, run {seconds * 1e3:.2f} ms on {data['platform']}",
    ]
    return Report(data, "\n".join(map(printable, lines)))
