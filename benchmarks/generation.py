"""Greedy decoding beside a plain onnxruntime loop: `python -m benchmarks.generation`."""

import argparse
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import zoo
from onnx2jax.tools.comparison.startup import peak_bytes
from onnx2jax.tools.comparison.timing import best_times

PROMPTS = {  # "The capital of France is", in each model's tokens
    "distilgpt2_kv": [464, 3139, 286, 4881, 318],
    "smollm2_q4": [504, 3575, 282, 4649, 314],
}

Generator = Callable[[list[int], int], list[int]]


def with_onnxruntime(source: str | bytes, head_size: int = 64) -> Generator:
    """Each step's present is the next one's past. Some files leave `head_size` symbolic."""
    import onnxruntime

    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    shapes = {spec.name: spec.shape for spec in session.get_inputs()}
    pasts = [name for name in shapes if name.startswith("past_key_values.")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]

    def empty(name: str) -> np.ndarray:
        return np.zeros((1, shapes[name][1], 0, head_size), np.float32)

    def generate(prompt: list[int], count: int) -> list[int]:
        tokens, cache, seen = list(prompt), [empty(name) for name in pasts], 0
        for _ in range(count):
            feeds = {
                "input_ids": np.array([tokens[seen:]], np.int64),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": np.arange(seen, len(tokens))[None],
                "use_cache_branch": np.array([seen > 0]),
                **dict(zip(pasts, cache, strict=True)),
            }
            logits, *cache = session.run(outputs, {name: feeds[name] for name in shapes})
            seen = len(tokens)
            tokens.append(int(logits[0, -1].argmax()))
        return tokens

    return generate


def with_onnx2jax(source: str | bytes) -> Generator:
    import onnx2jax

    model = onnx2jax.load(source)
    return lambda prompt, count: onnx2jax.generate(model, prompt, count).tolist()


CONTENDERS: dict[str, Callable[[str], Generator]] = {
    "onnx2jax": with_onnx2jax,
    "onnxruntime": with_onnxruntime,
}


def compare(name: str, count: int, rounds: int) -> dict[str, dict[str, float]]:
    """For each contender: its speed, its cold start, and how long it agrees with onnxruntime."""
    path, prompt = str(zoo.path(name)), PROMPTS[name]
    results = {contender: _in_subprocess(contender, name, count) for contender in CONTENDERS}
    generators = {contender: build(path) for contender, build in CONTENDERS.items()}
    tokens = {contender: generate(prompt, count) for contender, generate in generators.items()}
    calls = {contender: partial(run, prompt, count) for contender, run in generators.items()}
    best = best_times(calls, rounds)
    for contender, result in results.items():
        same = np.equal(tokens[contender], tokens["onnxruntime"])[len(prompt) :]
        result["tokens_per_second"] = count / best[contender]
        result["speed_ratio"] = best["onnxruntime"] / best[contender]
        result["same_tokens"] = int(same.cumprod().sum())
    return results


def _in_subprocess(contender: str, name: str, count: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.generation", name, f"--tokens={count}"]
    result: dict[str, float] = json.loads(subprocess.check_output([*command, "--cold", contender]))
    return result


def _cold_start(contender: str, name: str, count: int) -> dict[str, float]:
    started = time.perf_counter()
    CONTENDERS[contender](str(zoo.path(name)))(PROMPTS[name], count)
    seconds = time.perf_counter() - started
    return {"cold_seconds": seconds, "peak_megabytes": (peak_bytes() or math.nan) / 1e6}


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
    print("| Model | Runtime | Tokens/s | Speed ratio | Same tokens | Cold start | Peak memory |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in args.models:
        for contender, row in compare(name, args.tokens, args.rounds).items():
            print(
                f"| {name} | {contender} | {row['tokens_per_second']:.1f} "
                f"| {row['speed_ratio']:.2f} | {row['same_tokens']} of {args.tokens} "
                f"| {row['cold_seconds']:.1f} s | {row['peak_megabytes']:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
