"""Whether a request goes to a padded program, and what is worth compiling in the background."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.ir import Module
from onnx2jax.ir.limits import EXHAUSTION
from onnx2jax.runtime.buckets import ladders, programs, waste
from onnx2jax.runtime.buckets.dimensions import names_of
from onnx2jax.runtime.buckets.family import Family, Served
from onnx2jax.runtime.buckets.layout import Cell, History, Layout
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.target import with_these_settings
from onnx2jax.support import background
from onnx2jax.support.warning import warn

_MOST_FAMILIES = 1024
# A shape gets its exact program once it has had `_FREQUENT` of `_WINDOW` padded calls.
_FREQUENT, _WINDOW, _MOST_PROMOTED = 24, 192, 6
# A tighter bucket is compiled once it would have saved this share of a compile's time.
_PAYBACK = 0.5


class Buckets:
    """The padded programs of one module's stages."""

    def __init__(self, module: Module, cache: CompileCache[Program]) -> None:
        self._module, self._cache = module, cache
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._lock = threading.Lock()
        self._has_warned = False

    def run(self, request: Request) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The stage's computed and known outputs, or None if they take an exact program."""
        if not (found := self._find(request)):
            return None
        layout, family = found
        history = family.history.after(layout.numbers)
        if not (served := family.serving(layout.numbers)):
            if self._cache.is_building(request.key()):  # another thread has begun the exact one
                return None
            spread = None if family.forced or history.is_growing else history
            served = family.build(request, layout, partial(family.cells, history), spread)
            if served is None:
                return None
        else:
            self._cache.find(served.key)
        started = time.perf_counter()
        try:
            outputs = programs.run(served.program, request, layout, served.cell, served.solution)
        except EXHAUSTION as error:  # the exact program may still fit the memory
            family.suspect(layout.numbers, served.cell, error)
            return None
        family.history = history
        if outputs and not history.is_growing:
            self._tighten(request, layout, family, served, time.perf_counter() - started)
        if outputs and self._module.options.shapes == "auto":
            self._promote(request, layout, family)
        return outputs

    def note(self, request: Request) -> None:
        """An exact program has been compiled for the request."""
        if found := self._find(request):
            layout, family = found
            family.history = family.history.after(layout.numbers)
            family.exact_compiles += 1
            if (error := family.confirmed_failure(layout.numbers)) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"each new shape may compile, because a padded program failed ({error}). The "
                    'results are not affected. Load the model with shapes="exact" to accept this.'
                )

    def warm_up(self, request: Request, dimensions: Collection[str]) -> bool:
        """Compile the request's own bucket, if it pads these dimensions or always pads any."""
        if not (found := self._find(request)):
            return False
        layout, family = found
        also = [place for place, names in enumerate(family.names) if {*names} & {*dimensions}]
        history, family.warmed = History().after(layout.numbers), family.warmed.union(also)
        served = family.build(
            request, layout, lambda: [family.cell(history, ladders.coarse, also)], None
        )
        if obstacle := next(filter(None, map(family.rigid.get, also)), None):
            warn(f"calls within the ranges will still compile for new shapes, because {obstacle}.")
        return served is not None

    def obstacles(self) -> list[str]:
        """Why some sizes have turned out to need exact programs."""
        with self._lock:
            families = list(self._families.values())
        found = (x.rigid.get(place) for x in families for place in sorted(x.history.varied()))
        return list(dict.fromkeys(filter(None, found)))

    def _find(self, request: Request) -> tuple[Layout, Family] | None:
        target = request.target
        if self._module.options.shapes == "exact" or target.traced or not target.is_one_device:
            return None
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # they would check the padding
            return None
        if (layout := Layout.of(request)) is None:
            return None
        with self._lock:
            if layout.family not in self._families:
                self._families[layout.family] = self._new_family(request, layout)
                if len(self._families) > _MOST_FAMILIES:
                    self._families.popitem(last=False)
            self._families.move_to_end(layout.family)
            return layout, self._families[layout.family]

    def _new_family(self, request: Request, layout: Layout) -> Family:
        module, options = self._module, self._module.options
        names, forced, chosen = [], set(), {}
        for place, (name, axis) in enumerate(layout.places):
            if spec := module.signature.specs.get(name):
                # An input's value is the caller's choice, until it has been seen to vary.
                names.append(() if axis is None else names_of(spec, axis))
                is_open = bool(names[-1])
            else:
                names.append(())
                shape = module.type_of(name).shape
                is_open = axis is None or not shape or not isinstance(shape[axis], int)
            if is_open and options.shapes == "padded":
                forced.add(place)
            for dimension in {*names[-1]} & options.buckets.keys():
                chosen[place] = tuple(map(int, options.buckets[dimension]))
        tolerated = waste.tolerance(len(request.stage.graph.nodes))
        return Family(self._cache, names, frozenset({*forced, *chosen}), chosen, tolerated)

    def _tighten(
        self, request: Request, layout: Layout, family: Family, served: Served, seconds: float
    ) -> None:
        """Compile the call's own bucket, if the user chose it or if it would pay by now."""
        history = family.history
        cell = family.cell(history, ladders.fine)
        formulas, cost = served.program.formulas, family.held.get((served.cell, served.key))
        if formulas is None or cost is None or cell == served.cell:
            return
        if cell not in family.works:
            if len(family.works) > _MOST_FAMILIES:
                family.works.clear()
                family.lost.clear()
            family.works[cell] = formulas.work([cell.limits[i] for i, *_ in served.cell.symbols])
        share = family.works.get(cell, 0) / max(cost.work, 1)
        is_chosen = any(cell.limits[i] < served.cell.limits[i] for i in family.chosen)
        lost = family.lost[cell] = family.lost.get(cell, 0) + seconds * max(1 - share, 0)
        price = _PAYBACK * cost.seconds
        if lost >= 0 and (is_chosen or lost > price) and self._has_room():

            def choose() -> list[Cell]:
                return [family.cell(history, ladders.fine)]

            # A padded trace reads only the shapes of arrays, but the values of `others`.
            layout = layout._replace(others=jax.tree.map(np.copy, layout.others))
            if _in_background(partial(family.build, request, layout, choose, None)):
                family.lost[cell] = -math.inf  # one try is enough

    def _promote(self, request: Request, layout: Layout, family: Family) -> None:
        recent = family.recent
        recent[layout.numbers] += 1
        if recent[layout.numbers] >= _FREQUENT and self._has_room():
            family.promoted = {key for key in family.promoted if self._cache.peek(key)}
            if len(family.promoted) < _MOST_PROMOTED:
                key, build = request.key(), request.detached().build
                if _in_background(lambda: self._cache.get(key, build, spare=is_padded)):
                    family.promoted = {*family.promoted, key}
                    recent[layout.numbers] = 0
        if sum(recent.copy().values()) >= _WINDOW:
            recent.clear()

    def _has_room(self) -> bool:
        """What is only nice to have must not push out what calls need."""
        info = self._cache.info()
        return info.currsize < info.maxsize


def is_padded(program: Program) -> bool:
    return program.formulas is not None


def _in_background(job: Callable[[], object]) -> bool:
    return background.start(with_these_settings(job))
