"""Greedy decoding beside a plain onnxruntime loop: `python -m benchmarks.generation`."""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmarks import zoo
from onnx2jax.tools.comparison.timing import best_times, peak_bytes

PROMPTS = {
    # "The capital of France is", in each model's tokens.
    "distilgpt2_kv": [464, 3139, 286, 4881, 318],
    "smollm2_q4": [504, 3575, 282, 4649, 314],
    # Transcribe English, without timestamps.
    "whisper_decoder": [50258, 50259, 50359, 50363],
    "t5_decoder": [0],
}
LONG, BATCH = 512, 8

Generator = Callable[..., list[Any]]


def with_onnxruntime(source: str) -> Generator:
    from benchmarks.plain_loop import PlainLoop

    return PlainLoop(source)


def with_onnx2jax(source: str) -> Generator:
    import onnx2jax

    model = onnx2jax.load(source)
    return lambda ids, count, **inputs: onnx2jax.generate(model, ids, count, inputs=inputs).tolist()


CONTENDERS = {"onnx2jax": with_onnx2jax, "onnxruntime": with_onnxruntime}


def encoded(name: str, batch: int = 1) -> dict[str, np.ndarray]:
    """What an encoder would give, if the model needs it."""
    feeds = zoo.inputs(name)
    return {x: feeds[x].repeat(batch, 0) for x in feeds if x.startswith("encoder_")}


def compare(name: str, count: int, rounds: int) -> dict[str, dict[str, float]]:
    """For each contender: its times, its cold start, and how long it agrees with onnxruntime."""
    path, prompt = str(zoo.path(name)), PROMPTS[name]
    results = {contender: _in_subprocess(contender, name, count) for contender in CONTENDERS}
    generators = {contender: build(path) for contender, build in CONTENDERS.items()}
    jobs = {"one": (prompt, count, encoded(name))}
    jobs["batch"] = [prompt] * BATCH, count, encoded(name, BATCH)
    if not encoded(name):
        jobs["first"] = np.random.default_rng(0).integers(256, 8000, LONG), 1, {}
    for job, (ids, tokens, inputs) in jobs.items():
        calls = {x: partial(run, ids, tokens, **inputs) for x, run in generators.items()}
        found = {contender: call() for contender, call in calls.items()}
        for contender, seconds in best_times(calls, rounds if job == "one" else 1).items():
            same = np.equal(found[contender], found["onnxruntime"]).cumprod(-1).sum(-1).min()
            results[contender] |= {job: seconds, f"same_{job}": same - np.shape(ids)[-1]}
    results["onnx2jax"]["bytes"] = bytes_read(path, prompt, encoded(name))
    return results


def bytes_read(path: str, prompt: list[int], inputs: dict[str, np.ndarray]) -> int:
    """By one step: the weights that it multiplies by, and an encoder's keys and values."""
    import onnx2jax
    from onnx2jax.api.model import structure_of
    from onnx2jax.generation import graphs
    from onnx2jax.generation.interface import Interface
    from onnx2jax.ir import Weight

    model = onnx2jax.load(path)
    module = structure_of(model).runner.optimized
    graph = graphs.for_decode(module, Interface.of(module))
    read = {name for node in graph.nodes if "Gather" not in node.op_type for name in node.inputs}
    weights = (x for name in read if isinstance(x := module.constants.get(name), Weight))
    cache = onnx2jax.Decoder(model).prefill(prompt, inputs=inputs)[1] if inputs else None
    cross = [x for name, x in cache.context.items() if name in read] if cache else []
    return sum(x.size * x.dtype.itemsize for x in (*weights, *cross))


def bandwidth(size: int) -> float:
    """Bytes per second, with all cores reading `size` bytes again and again."""
    shares = np.array_split(np.ones(size // 4, np.int32), os.cpu_count() or 1)
    with ThreadPoolExecutor(len(shares)) as pool:
        return size / best_times({"": lambda: [*pool.map(np.max, shares)]}, 10)[""]


def _in_subprocess(contender: str, name: str, count: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.generation", name, f"--tokens={count}"]
    result: dict[str, float] = json.loads(subprocess.check_output([*command, "--cold", contender]))
    return result


def _cold_start(contender: str, name: str, count: int) -> dict[str, float]:
    inputs, started = encoded(name), time.perf_counter()
    CONTENDERS[contender](str(zoo.path(name)))(PROMPTS[name], count, **inputs)
    seconds = time.perf_counter() - started
    return {"cold_seconds": seconds, "peak_megabytes": (peak_bytes() or math.nan) / 1e6}


def _row(name: str, results: dict[str, dict[str, float]], count: int) -> list[str]:
    ours, theirs = results.values()

    def speed(job: str, tokens: int) -> str:
        return f"{tokens / ours[job]:.0f} ({theirs[job] / ours[job]:.2f}x)"

    first = (
        "first" in ours and f"{ours['first'] * 1e3:.0f} ms ({theirs['first'] / ours['first']:.2f}x)"
    )
    read = ours["bytes"] * count / ours["one"]
    return [
        name,
        speed("one", count),
        speed("batch", count * BATCH),
        first or "",
        f"{read / 1e9:.0f} of {bandwidth(int(ours['bytes'])) / 1e9:.0f}",
        f"{min(ours['same_one'], ours['same_batch'])} of {count}",
        f"{ours['cold_seconds']:.1f} s ({theirs['cold_seconds']:.1f})",
        f"{ours['peak_megabytes']:.0f} MB ({theirs['peak_megabytes']:.0f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(PROMPTS), help=", ".join(PROMPTS))
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", choices=CONTENDERS, help="measure only this one's first run")
    args = parser.parse_args()
    if unknown := set(args.models) - set(PROMPTS):
        parser.error(f"there is no prompt for {min(unknown)}")
    if args.cold:
        print(json.dumps(_cold_start(args.cold, args.models[0], args.tokens)))
        return
    print("In brackets: the speed relative to onnxruntime's, or onnxruntime's own figure.\n")
    columns = ["Model", "Tokens/s", f"Batch of {BATCH}", f"First token after {LONG}"]
    columns += "GB/s read, of the machine's", "Same tokens", "Cold start", "Peak memory"
    print("|", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) - 1))
    for name in args.models:
        row = _row(name, compare(name, args.tokens, args.rounds), args.tokens)
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
