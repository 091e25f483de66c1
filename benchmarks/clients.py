"""Programs with and without `patch_onnxruntime`: `python -m benchmarks.clients [NAME ...]`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import onnx2jax
from benchmarks import zoo
from benchmarks.report import machine, print_header, print_row
from benchmarks.streams import TURN, timed
from benchmarks.zoo.feeds import Rng
from onnx2jax.tools.comparison.peers import import_peer

WARM, TIMED = 30, 30
WORDS = """the a of and to in that with for from every model small large quiet morning river window
    paper garden number letter teacher engine market winter yellow carried opened found brought
    follows measures returns before after under between slowly often never together""".split()  # noqa: SIM905


def words(rng: Rng, fewest: int, most: int) -> str:
    return " ".join(rng.choice(WORDS, rng.integers(fewest, most + 1))).capitalize()


def sentence(rng: Rng) -> str:
    return words(rng, 4, 20) + "."


def page(rng: Rng) -> Image.Image:
    """Pages differ in size, and in the number, length and height of their lines."""
    width, height = map(int, rng.integers(600, 1100, 2))
    image = Image.new("RGB", (width, height), "white")
    for top in range(30, height - 60, height // int(rng.integers(4, 15))):
        font = ImageFont.load_default(int(rng.integers(18, 30)))
        ImageDraw.Draw(image).text((30, top), words(rng, 1, width // 130), "black", font)
    return image


def rapidocr() -> Callable[[Image.Image], Any]:
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    return lambda image: reader(image)[0]


def same_lines(got: Any, want: Any) -> None:
    np.testing.assert_equal([line[:2] for line in got], [line[:2] for line in want])
    np.testing.assert_allclose([line[2] for line in got], [line[2] for line in want], atol=1e-4)


def piper() -> Callable[[str], Any]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    source: Any = zoo.MODELS["piper"].source
    voice = PiperVoice.load(zoo.path("piper"), hf_hub_download(source.repo, f"{source.file}.json"))
    # Without noise and unscaled, the results can be compared at the model's tolerance.
    silent = SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    return lambda text: [chunk.audio_float_array for chunk in voice.synthesize(text, silent)]


def same_speech(got: Any, want: Any) -> None:
    zoo.assert_close("piper", got, want)


class Client(NamedTuple):
    start: Callable[[], Callable[[Any], Any]]
    make_input: Callable[[Rng], Any]
    check: Callable[[Any, Any], None]


CLIENTS = {
    "rapidocr": Client(rapidocr, page, same_lines),
    "piper": Client(piper, sentence, same_speech),
}


def race(name: str, inputs: Sequence[Any], mismatches: list[str]) -> None:
    client = CLIENTS[name]
    theirs = client.start()
    with onnx2jax.patch_onnxruntime():
        ours = client.start()
    seconds = []
    for turn in (inputs[:WARM], *(inputs[i : i + TURN] for i in range(WARM, len(inputs), TURN))):
        (their_times, wanted), (our_times, results) = timed(theirs, turn), timed(ours, turn)
        seconds.extend(zip(our_times, their_times, strict=True))
        for got, want in zip(results, wanted, strict=True):
            try:
                client.check(got, want)
            except AssertionError as error:
                mismatches.append(f"{name}: {' '.join(str(error).split())[:300]}")
    warm, later = np.split(np.array(seconds), [WARM])
    pairs = (warm.sum(0), 1000 * later.mean(0), 1000 * later.max(0))
    speed = later[:, 1].sum() / later[:, 0].sum()
    print_row(name, *(f"{a:,.0f}, {b:,.0f}" for a, b in pairs), f"{speed:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CLIENTS)}")
    parser.add_argument("--seed", type=int, default=0, help="of the pages and sentences")
    args = parser.parse_args()
    if unknown := {*args.names} - {*CLIENTS}:
        parser.error(f"unknown {sorted(unknown)}; choose from {', '.join(CLIENTS)}")
    import_peer("onnxruntime")
    mismatches: list[str] = []
    print(machine())
    print_header("Client", "Warm-up, s", "Mean ms", "Slowest ms", "Against onnxruntime")
    for name in args.names or CLIENTS:
        rng = np.random.default_rng(args.seed)
        race(name, [CLIENTS[name].make_input(rng) for _ in range(WARM + TIMED)], mismatches)
    for mismatch in mismatches:
        print(mismatch, file=sys.stderr)
    return bool(mismatches)


if __name__ == "__main__":
    sys.exit(main())
