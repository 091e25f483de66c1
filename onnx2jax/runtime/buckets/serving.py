"""Running a direct call in a padded program, and noticing when another program would pay."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.dtypes import ALIGNMENT, NDArray
from onnx2jax.errors import warn
from onnx2jax.ir import Module
from onnx2jax.ir.limits import EXHAUSTION
from onnx2jax.padding import GUARDS_PASSED
from onnx2jax.runtime.buckets.bucketing import (
    Bucket,
    History,
    Inputs,
    Sizes,
    coarse,
    fine,
    round_up,
)
from onnx2jax.runtime.buckets.compiling import PaddedStage
from onnx2jax.runtime.buckets.programs import Match, compile_ahead
from onnx2jax.runtime.cache import LRUCache
from onnx2jax.runtime.program import Program, Request

#: A stage's outputs: those that its program computes, and those that are known without it.
Outputs = tuple[dict[str, Any], dict[str, Any]]

_MOST_REMEMBERED = 1024
# A shape gets its exact program once it has had `_FREQUENT` of `_WINDOW` padded calls.
_FREQUENT, _WINDOW, _MOST_PROMOTED = 24, 192, 6
# A tighter bucket is compiled once it would have saved this share of a compile's time.
_PAYBACK = 0.5


class Buckets:
    """The padded programs of one module's stages."""

    def __init__(self, module: Module, cache: LRUCache[Program]) -> None:
        self._mode, self._cache = module.options.shapes, cache
        self._stages: OrderedDict[Hashable, PaddedStage] = OrderedDict()
        self._lock = threading.Lock()
        self._has_warned = False

    def run(self, request: Request) -> Outputs | None:
        """None if the request takes an exact program."""
        if not (found := self._find(request)):
            return None
        inputs, stage = found
        history = stage.history.after(inputs.sizes)
        if match := stage.programs.find(inputs.sizes):
            self._cache.find(match.entry.key)
        elif not self._cache.is_building(request.key()):  # as by another thread
            spread = None if stage.forced or history.is_growing else history
            match = stage.compile(request, inputs, partial(stage.candidates, history), spread)
        if match is None:
            return None
        started = time.perf_counter()
        try:
            outputs = _run(match, request, inputs)
        except EXHAUSTION as error:  # the exact program may still fit the memory
            stage.suspect(inputs.sizes, match.entry.bucket, error)
            return None
        stage.history = history
        if outputs and not history.is_growing:
            self._tighten(request, inputs, stage, match, time.perf_counter() - started)
        if outputs and self._mode == "auto":
            self._promote(request, inputs, stage)
        return outputs

    def note(self, request: Request) -> None:
        """An exact program has been compiled for the request."""
        if found := self._find(request):
            inputs, stage = found
            stage.history = stage.history.after(inputs.sizes)
            stage.exact_compiles += 1
            if (error := stage.confirmed_failure(inputs.sizes)) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"each new shape may compile, because a padded program failed ({error}). The "
                    'results are not affected. Load the model with shapes="exact" to accept this.'
                )

    def warm_up(self, request: Request, dimensions: Collection[str]) -> bool:
        """Compile the request's own bucket, if it pads these dimensions or always pads any."""
        if not (found := self._find(request)):
            return False
        inputs, stage = found
        also = [at for at, names in enumerate(stage.names) if {*names} & {*dimensions}]
        history, programs = History().after(inputs.sizes), stage.programs
        programs.requested = dict.fromkeys(also, ()) | programs.requested
        match = stage.compile(request, inputs, lambda: [stage.bucket(history, coarse, also)])
        if obstacle := next(filter(None, map(programs.unpaddable.get, also)), None):
            reason = obstacle.reason
            warn(f"calls within the ranges will still compile for new shapes, because {reason}.")
        return match is not None

    def obstacles(self) -> list[str]:
        """Why some sizes have turned out to need exact programs."""
        with self._lock:
            stages = list(self._stages.values())
        found = (x.programs.unpaddable.get(at) for x in stages for at in sorted(x.history.varied()))
        return list(dict.fromkeys(obstacle.reason for obstacle in found if obstacle))

    def _find(self, request: Request) -> tuple[Inputs, PaddedStage] | None:
        if (
            self._mode == "exact"
            or request.target.under_transform
            or not request.target.is_one_device
        ):
            return None
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # they would check the padding
            return None
        if (inputs := Inputs.of(request)) is None:
            return None
        with self._lock:
            if stage := self._stages.get(inputs.key):
                self._stages.move_to_end(inputs.key)
            else:
                stage = self._stages[inputs.key] = PaddedStage.of(request, inputs, self._cache)
                if len(self._stages) > _MOST_REMEMBERED:
                    self._stages.popitem(last=False)
        return inputs, stage

    def _tighten(
        self,
        request: Request,
        inputs: Inputs,
        stage: PaddedStage,
        match: Match[Program],
        seconds: float,
    ) -> None:
        """Compile the call's own bucket, if the user chose it or if it would pay by now."""
        entry, formulas, chosen = match.entry, match.program.formulas, stage.chosen
        limits = list(inputs.sizes)
        for positions in entry.bucket.symbols:
            for at in positions:
                size = limits[at]
                limits[at] = round_up(size, chosen[at], fine) if at in chosen else fine(size)
        if formulas is None or (tight := Bucket(entry.bucket.symbols, (*limits,))) == entry.bucket:
            return
        if len(stage.savings) > _MOST_REMEMBERED:
            stage.savings = {}
        work, saved = stage.savings.get(tight) or (formulas.work(tight.capacities), 0.0)
        saved += seconds * max(1 - work / max(entry.work, 1), 0)
        is_chosen = any(limits[at] < entry.bucket.limits[at] for at in chosen)
        if saved >= 0 and (is_chosen or saved > _PAYBACK * entry.seconds) and self._has_space():
            history = stage.history
            # A padded trace reads only the shapes of arrays, but the values of static inputs.
            inputs = inputs._replace(static=jax.tree.map(np.copy, inputs.static))
            job = partial(stage.compile, request, inputs, lambda: [stage.bucket(history, fine)])
            if compile_ahead(job):
                saved = -math.inf  # one try is enough
        stage.savings[tight] = work, saved

    def _promote(self, request: Request, inputs: Inputs, stage: PaddedStage) -> None:
        """Compile the exact program of a frequent shape."""
        recent = stage.recent
        recent[inputs.sizes] = count = recent.get(inputs.sizes, 0) + 1
        if count >= _FREQUENT and self._has_space():
            stage.promoted = {key for key in stage.promoted if self._cache.peek(key)}
            if len(stage.promoted) < _MOST_PROMOTED:
                key, build = request.key(), request.detached().build
                if compile_ahead(lambda: self._cache.get(key, build, spare=is_padded)):
                    stage.promoted = {*stage.promoted, key}
                    recent[inputs.sizes] = 0
        if sum([*recent.values()]) >= _WINDOW:
            recent.clear()

    def _has_space(self) -> bool:
        """What is only nice to have must not push out what calls need."""
        info = self._cache.info()
        return info.currsize < info.maxsize


def is_padded(program: Program) -> bool:
    return program.formulas is not None


def padded_copy(x: NDArray, shape: Sizes) -> NDArray:
    """It is aligned, so that JAX need not copy it again."""
    memory = np.zeros(math.prod(shape) * x.itemsize + ALIGNMENT, np.uint8)
    padded = np.ndarray(shape, x.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _run(match: Match[Program], request: Request, inputs: Inputs) -> Outputs | None:
    """None if the program's own guards fail, and the exact one must answer after all.

    NumPy pads and cuts, since JAX would compile that for each new size.
    """
    (entry, program, solution), arguments, start = match, [], 0
    for x in inputs.arrays.values():
        shape, start = entry.bucket.limits[start : start + x.ndim], start + x.ndim
        arguments.append(x if shape == x.shape else padded_copy(np.asarray(x), shape))
    computed = {}
    if program.computed:
        weights = request.weights.arguments(program.weights, request.target.placement)
        outputs = program.run(weights, [*arguments, solution.tables])
        jax.block_until_ready(outputs[0])  # the caller may refill its arrays
        computed = dict(zip(program.computed, outputs, strict=True))
    known = {**program.known, **solution.values}
    if not np.asarray((known if GUARDS_PASSED in known else computed).pop(GUARDS_PASSED)):
        return None
    for name, shape in solution.shapes.items():
        if shape != computed[name].shape:
            computed[name] = np.asarray(computed[name])[tuple(map(slice, shape))]
    return computed, known
