"""Kernel times from JAX's profiler."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from onnx2jax.errors import InputError

_MARK = "onnx2jax run"


class Event(NamedTuple):
    instruction: str
    thread: str
    start: float  # in seconds, from the start of the run
    seconds: float


class Run(NamedTuple):
    seconds: float
    events: list[Event]


def fastest_runs(calls: Sequence[Callable[[], object]], repeats: int) -> list[Run]:
    """For each call, the kernels of its fastest repeat."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"JAX's profiler is in use. Stop it first: {error}") from error
        try:
            for call in calls:
                for _ in range(repeats):
                    with jax.profiler.TraceAnnotation(_MARK):
                        jax.block_until_ready(call())
        finally:
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # jaxlib's own
        marks, kernels = _read(data)
    runs = []
    for first in range(0, len(marks), repeats):
        start, seconds = min(marks[first : first + repeats], key=lambda mark: mark[1])
        within = (e for e in kernels if start <= e.start <= start + seconds)
        runs.append(Run(seconds, [e._replace(start=e.start - start) for e in within]))
    return runs


def _read(data: Any) -> tuple[list[tuple[float, float]], list[Event]]:
    """The start and length of each run, and all the kernels."""
    lines = (line for plane in data.planes for line in plane.lines)
    events = [(line.name, event) for line in lines for event in line.events]
    marks, kernels, latest = [], list[Event](), dict[str, int]()
    for thread, event in sorted(events, key=lambda pair: pair[1].start_ns):
        start, seconds = event.start_ns / 1e9, event.duration_ns / 1e9
        if event.name == _MARK:
            marks.append((start, seconds))
        elif event.name in latest:
            # On CPU, a kernel that goes to other threads has its true end in a second event.
            # That event may in turn wait for the kernels that follow, so stop at the next of them.
            kernel = kernels[index := latest.pop(event.name)]
            later = (
                e.start for e in kernels[index + 1 :] if e.start > kernel.start + kernel.seconds
            )
            start = min(start, next(later, start))
            kernels[index] = kernel._replace(seconds=max(kernel.seconds, start - kernel.start))
        elif instruction := dict(event.stats).get("hlo_op"):
            latest[f"end: {instruction}"] = len(kernels)
            kernels.append(Event(str(instruction), thread, start, seconds))
    return marks, kernels
