"""One model in onnx2jax and in every installed peer, with their outputs compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.api.model import Model, structure_of
from onnx2jax.profiling.flops import total_flops
from onnx2jax.tools.comparison import peers
from onnx2jax.tools.comparison.timing import best_times, measure_startup, seconds_from_cache

OURS = "onnx2jax"

#: Raises AssertionError unless our outputs, the first argument, are close to a peer's.
Check = Callable[[Sequence[Any], Sequence[Any]], None]


@dataclass
class Result:
    """Each mapping is by runtime."""

    flops: int
    seconds: dict[str, float] = field(default_factory=dict)
    first_result_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    #: Our time to a first result when the persistent cache already has the programs.
    cached_first_result_seconds: float | None = None
    mismatches: dict[str, str] = field(default_factory=dict)
    #: The peers that cannot run the model, and why.
    failures: dict[str, str] = field(default_factory=dict)
    #: Not by runtime, but by the way in which our model is called.
    form_seconds: dict[str, float] = field(default_factory=dict)


def benchmark(
    model: Model,
    path: str,
    feeds: Mapping[str, Any],
    check: Check,
    *,
    rounds: int,
    startup: bool,
    forms: Mapping[str, Callable[[], Mapping[str, Any]]] | None = None,
    **options: Any,
) -> Result:
    """`model` is `load(path, **options)`. With `startup`, also measure first results and memory.

    `forms` are other ways to call the model, which are timed and checked in the same run.
    """
    gpu, their_feeds = jax.default_backend() != "cpu", peers.plain_feeds(feeds)
    ours: dict[str, Callable[[], Any]] = {OURS: partial(model, feeds), **(forms or {})}
    results = [call() for call in ours.values()]
    outputs = [[y[spec.name] for spec in model.outputs] for y in results]  # one may be listed twice
    graph = structure_of(model).file.graph.pruned()
    result = Result(total_flops(graph, model.resolved_shapes(feeds)).flops)
    contenders: dict[str, Callable[[], object]] = {x: partial(_finish, ours[x]) for x in ours}
    for name in peers.installed():
        try:
            contender = partial(peers.open_peer(name, path, gpu=gpu), their_feeds)
            theirs = contender()
        except Exception as error:  # a peer's failures share no base class
            result.failures[name] = " ".join(str(error).split())[:200]
            continue
        contenders[name] = contender
        try:
            for each in outputs:
                check(each, theirs)
        except AssertionError as error:
            result.mismatches[name] = " ".join(str(error).split())[:200]
    result.seconds = best_times(contenders, rounds)
    result.form_seconds = {name: result.seconds.pop(name) for name in forms or ()}
    if startup:
        for name in result.seconds:
            settings = options if name == OURS else {"gpu": gpu}
            first = measure_startup(name, path, feeds, **settings)
            result.first_result_seconds[name], result.peak_bytes[name] = first
        result.cached_first_result_seconds = seconds_from_cache(path, feeds, **options)
    return result


def _finish(call: Callable[[], Mapping[str, Any]]) -> None:
    for value in call().values():
        if isinstance(value, jax.Array):
            value.block_until_ready()


def peak_flops() -> float:
    """The fastest float32 matrix product that XLA or NumPy achieves here, in FLOP/s."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    host = np.ones((size, size), np.float32)
    device, product = jax.device_put(host), jax.jit(partial(jax.numpy.matmul, precision="highest"))
    contenders = {"xla": lambda: product(device, device).block_until_ready()}
    if jax.default_backend() == "cpu":
        contenders["numpy"] = lambda: host @ host
    return float(2 * size**3 / min(best_times(contenders, rounds=5).values()))
