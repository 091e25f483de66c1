"""What a new sentence length costs a speech model: `python -m benchmarks.lengths`."""

import time

import jax
import numpy as np

import onnx2jax
from benchmarks import zoo
from benchmarks.report import machine, print_header, print_row
from onnx2jax.tools.comparison.startup import seconds_from_cache

CALLS = {"First call": 0, "New length": 1, "Another new length": 2, "Seen length": 0}
PADDED_PHONEMES = 128


def in_one_process(name: str, padded: bool = False) -> list[float]:
    model, seconds = onnx2jax.load(zoo.path(name)), []
    for variant in CALLS.values():
        feeds = zoo.inputs(name, variant)
        if padded:  # `input_lengths` masks the padding
            extra = PADDED_PHONEMES - feeds["input"].shape[1]
            feeds["input"] = np.pad(feeds["input"], [(0, 0), (0, extra)])
        started = time.perf_counter()
        outputs = jax.block_until_ready(model(feeds))
        seconds.append(time.perf_counter() - started)
        zoo.assert_close(name, outputs.values(), zoo.reference(name, variant))
    return seconds


print(machine())
print_header("Seconds", *CALLS, "Load and first call from the persistent cache")
for name in ("piper", "kokoro"):
    seconds = *in_one_process(name), seconds_from_cache(str(zoo.path(name)), zoo.inputs(name))
    print_row(name, *(f"{x:.1f}" for x in seconds))
print_row("piper, padded", *(f"{x:.1f}" for x in in_one_process("piper", padded=True)), "")
