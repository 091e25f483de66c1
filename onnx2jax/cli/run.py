"""`onnx2jax run`."""

import argparse
import time

from onnx2jax.cli import arguments
from onnx2jax.cli.console import Progress, Report
from onnx2jax.errors import InputError
from onnx2jax.support import files
from onnx2jax.support.text import printable

_EXAMPLES = """\
  onnx2jax run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
"""


def add_parser(commands: arguments.Commands) -> None:
    summary = "run a model and print its outputs"
    parser = arguments.add_command(commands, "run", summary, _EXAMPLES, run)
    arguments.add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--save",
        metavar="FILE",
        help="write the outputs to a .npz file, or a single one to .npy",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    if args.save is not None:
        if not args.save.lower().endswith((".npy", ".npz")):
            raise InputError(
                f"cannot save to {args.save!r}. Name a .npz file, or .npy for one output."
            )
        files.check_output(args.save, *arguments.files_read(args))

    import jax

    from onnx2jax.api.model import parts
    from onnx2jax.cli import arrays
    from onnx2jax.cli.inputs import actual_inputs
    from onnx2jax.cli.loading import load_model

    model = load_model(args, progress)
    structure, _ = parts(model)
    feeds = actual_inputs(structure.file, args)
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
