"""One contender, in a process of its own: the zoo's PyTorch has no JAX, and memory counts apart.

It takes a step for each line that it reads, and answers with its time, loss and peak memory.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import zoo

#: For each zoo model: its source, and the variant of its inputs that has a batch of 8.
SOURCES = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
}
VARIANT, RATE = 2, 1e-5


def loss_of(y: Any) -> Any:
    return ((y - 1) ** 2).mean()


def ours(name: str, **options: Any) -> Callable[[], float]:
    import jax

    import onnx2jax

    model, feeds = onnx2jax.load(zoo.path(name), **options), zoo.inputs(name, VARIANT)

    def update(params: Any, feeds: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda p: loss_of(*model.apply(p, feeds).values()))(params)
        return loss, jax.tree.map(lambda w, g: w - RATE * g, params, grads)

    jitted, params = jax.jit(update, donate_argnums=0), model.params

    def step() -> float:
        nonlocal params
        loss, params = jax.block_until_ready(jitted(params, feeds))
        return float(loss)

    return step


def pytorch(name: str) -> Callable[[], float]:
    import torch

    from benchmarks.zoo.exports import pretrained

    model = pretrained(*SOURCES[name])
    feeds = {key: torch.from_numpy(x) for key, x in zoo.inputs(name, VARIANT).items()}
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(model(**feeds)[0])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def serve(step: Callable[[], float]) -> None:
    unit = 1 if sys.platform == "darwin" else 1024
    for _ in sys.stdin:
        started = time.perf_counter()
        loss = step()
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(json.dumps([seconds, loss, peak]), flush=True)


if __name__ == "__main__":
    contender, name = sys.argv[1:]
    serve(pytorch(name) if contender == "pytorch" else ours(name))
