import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
import time

import jax

import onnx2jax
from benchmarks import zoo
from benchmarks.report import machine, print_header, print_row
from benchmarks.training.worker import SOURCES, VARIANT, loss_of
from benchmarks.zoo.sources import USUAL, export_python

_PAUSE = 0.1  # for the last contender's spinning threads to go to sleep


def race(name: str, pythons: dict[str, str], rounds: int) -> float:
    """Prints a row, and gives PyTorch's time over ours. They take turns."""
    steps: dict[str, list[list[float]]] = {contender: [] for contender in pythons}
    with contextlib.ExitStack() as cleanup:
        workers = {}
        for contender, python in pythons.items():
            command = [python, "-m", "benchmarks.training.worker", contender, name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[contender] = cleanup.enter_context(subprocess.Popen(command, **pipes))
        for _ in range(1 + rounds):
            for contender, worker in workers.items():
                time.sleep(_PAUSE)
                print(file=worker.stdin, flush=True)
                steps[contender].append(json.loads(worker.stdout.readline()))
    first, other = (taken[0][1] for taken in steps.values())
    assert math.isclose(first, other, rel_tol=1e-3), f"the losses differ: {first} and {other}"
    ours, theirs = (min(step[0] for step in taken[1:]) for taken in steps.values())
    peaks = (f"{taken[-1][2] / 1e6:,.0f}" for taken in steps.values())
    print_row(name, f"{ours * 1e3:,.0f}", f"{theirs * 1e3:,.0f}", f"{theirs / ours:.2f}", *peaks)
    return theirs / ours


def temporaries(name: str, *, checkpoint: bool) -> int:
    """The bytes of scratch space that XLA plans for a gradient."""
    model = onnx2jax.load(zoo.path(name), checkpoint=checkpoint)
    gradient = jax.jit(jax.grad(lambda model, feeds: loss_of(*model(feeds).values())))
    compiled = gradient.lower(model, zoo.inputs(name, VARIANT)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step beside eager PyTorch.")
    parser.add_argument("models", nargs="*", default=list(SOURCES))
    parser.add_argument("--rounds", type=int, default=10)
    about = "compare the temporaries of a gradient with and without checkpoint=True instead"
    parser.add_argument("--checkpoint", action="store_true", help=about)
    args = parser.parse_args()
    zoo.fetch(args.models)
    print(machine())
    if args.checkpoint:
        print_header("Model", "Temporaries, MB", "With checkpoint", "Share")
        for name in args.models:
            whole, kept = (temporaries(name, checkpoint=choice) for choice in (False, True))
            print_row(name, f"{whole / 1e6:,.0f}", f"{kept / 1e6:,.0f}", f"{kept / whole:.2f}")
        return
    with contextlib.ExitStack() as cleanup:
        pythons = {"onnx2jax": sys.executable, "pytorch": export_python(USUAL, cleanup)}
        print_header("Model", "onnx2jax, ms", "PyTorch, ms", "Speed", "Peak, MB", "PyTorch's peak")
        speeds = [race(name, pythons, args.rounds) for name in args.models]
    print(f"\nGeometric mean: {statistics.geometric_mean(speeds):.2f} of PyTorch's speed")


main()
