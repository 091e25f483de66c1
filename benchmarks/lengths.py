"""What a new sentence length costs a speech model: `python -m benchmarks.lengths`."""

import time

import jax

import onnx2jax
from benchmarks import zoo
from benchmarks.report import machine, print_header, print_row

NAME = "piper"

print(machine())
print_header(f"{NAME} call", "Seconds", "Programs compiled")
model = onnx2jax.load(zoo.path(NAME))
for label, variant in (("first", 0), ("new length", 1), ("another length", 2), ("seen length", 0)):
    feeds, before, started = zoo.inputs(NAME, variant), model.cache_info(), time.perf_counter()
    outputs = jax.block_until_ready(model(feeds))
    seconds = time.perf_counter() - started
    zoo.assert_close(NAME, outputs.values(), zoo.reference(NAME, variant))
    print_row(label, f"{seconds:.2f}", str(model.cache_info().misses - before.misses))
