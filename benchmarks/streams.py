"""Streams of changing shapes, beside onnxruntime: `python -m benchmarks.streams [MODEL ...]`."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

import onnx2jax
from benchmarks import zoo
from benchmarks.report import machine, print_header, print_row
from benchmarks.zoo import feeds
from benchmarks.zoo.feeds import Feeds, Rng
from onnx2jax.tools.comparison.peers import PeerModel, open_peer

WARM, TIMED, LONG = 60, 20, 2000
TURN = 5  # calls, before the other runtime has its turn
PAUSE = 0.08  # seconds, for the last one's spinning threads to go to sleep


def sentence(rng: Rng, length: int) -> Feeds:
    ids = np.array([[101, *rng.integers(1996, 12000, length - 2), 102]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def line(rng: Rng, width: int) -> Feeds:
    return {"x": feeds.printed(rng, 1, 48, width)}


def page(rng: Rng, sides: tuple[int, int]) -> Feeds:
    return {"x": feeds.printed(rng, 1, *sides)}


def phonemes(rng: Rng, count: int) -> Feeds:
    ids = np.zeros((1, count), np.int64)
    ids[0, ::2] = rng.integers(14, 39, ids[0, ::2].size)
    ids[0, 0], ids[0, -1] = 1, 2
    silent = np.array([0, 1, 0], np.float32)  # no noise, so that the results can be compared
    return {"input": ids, "input_lengths": np.array([count]), "scales": silent}


STREAMS: dict[str, tuple[Callable[..., Feeds], Sequence[object]]] = {
    "minilm": (sentence, range(8, 257)),
    "ppocr_rec": (line, range(100, 801)),
    "ppocr_det": (page, list(itertools.product(range(320, 673, 32), repeat=2))),
    "piper": (phonemes, range(31, 201)),
}
REPEATING = ("minilm", "ppocr_rec")


def timed(run: PeerModel, inputs: Sequence[Feeds]) -> tuple[list[float], list[list]]:
    time.sleep(PAUSE)
    seconds, outputs = [], []
    for given in inputs:
        started = time.perf_counter()
        outputs.append(run(given))
        seconds.append(time.perf_counter() - started)
    return seconds, outputs


def race(
    name: str, picks: Sequence[int], turns: Sequence[int], mismatches: list[str]
) -> tuple[np.ndarray, int]:
    """Each call's seconds in both runtimes, ours first, and the number of our compiles.

    Each output that is outside the model's tolerance adds to `mismatches`.
    """
    (make, shapes), rng = STREAMS[name], np.random.default_rng(1)
    session = onnx2jax.InferenceSession(zoo.path(name))
    peer = open_peer("onnxruntime", str(zoo.path(name)), gpu=False)
    seconds = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(turns)]):
        inputs = [make(rng, shapes[pick]) for pick in picks[start:stop]]
        theirs, wanted = timed(peer, inputs)
        ours, outputs = timed(lambda given: session.run(None, given), inputs)
        for got, want in zip(outputs, wanted, strict=True):
            try:
                zoo.assert_close(name, got, want)
            except AssertionError as error:
                mismatches.append(" ".join(str(error).split())[:300])
        seconds.extend(zip(ours, theirs, strict=True))
    return np.array(seconds).T, session._loaded.cache_info().misses  # noqa: SLF001


def distinct(name: str, seed: int, mismatches: list[str]) -> float:
    picks = np.random.default_rng(seed).choice(len(STREAMS[name][1]), WARM + TIMED, replace=False)
    (ours, theirs), compiles = race(name, picks, [WARM, *[TURN] * (TIMED // TURN)], mismatches)
    speed, extra = theirs[WARM:].sum() / ours[WARM:].sum(), (ours - theirs)[:WARM].sum()
    means = ", ".join(f"{1000 * x[WARM:].mean():.1f}" for x in (ours, theirs))
    print_row(
        name, f"{ours[0]:.1f}", f"{extra / ours[0]:.1f}", str(compiles), means, f"{speed:.2f}"
    )
    return speed


def repeating(name: str, seed: int, mismatches: list[str]) -> None:
    """Some shapes are far more common than others, as in a server's traffic."""
    rng, count = np.random.default_rng(seed), len(STREAMS[name][1])
    odds = rng.permutation(1 / np.arange(1, count + 1))
    seconds, compiles = race(
        name, rng.choice(count, LONG, p=odds / odds.sum()), [100] * 20, mismatches
    )
    cells = (", ".join(f"{1000 * pick(x):,.1f}" for x in seconds) for pick in (np.median, np.max))
    print_row(name, str(compiles), *cells)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.streams", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(STREAMS)}")
    parser.add_argument("--seed", type=int, default=0, help="of the order of the shapes")
    parser.add_argument("--short", action="store_true", help=f"leave out the {LONG:,} calls")
    args = parser.parse_args()
    if unknown := {*args.names} - {*STREAMS}:
        parser.error(f"unknown {sorted(unknown)}; choose from {', '.join(STREAMS)}")
    names = args.names or [*STREAMS]
    mismatches: list[str] = []
    print(machine())
    print_header("Model", "First call, s", "Warm-up, in first calls", "Compiles", "ms", "Speed")
    speeds = [distinct(name, args.seed, mismatches) for name in names]
    print_row("geometric mean", "", "", "", "", f"{statistics.geometric_mean(speeds):.2f}")
    if not args.short:
        print_header(f"{LONG:,} calls", "Compiles", "Median, ms", "Slowest, ms")
        for name in (name for name in names if name in REPEATING):
            repeating(name, args.seed, mismatches)
    for mismatch in mismatches:
        print(mismatch, file=sys.stderr)
    return bool(mismatches)


if __name__ == "__main__":
    sys.exit(main())
