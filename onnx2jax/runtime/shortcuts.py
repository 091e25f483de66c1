"""Repeating a call that was one program, without planning it again."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Sharding

from onnx2jax.runtime import keys
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.executor import Launch
from onnx2jax.runtime.program import Program, wait_for_numpy_inputs
from onnx2jax.runtime.weight_cache import WeightSource

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


class _Shortcut(NamedTuple):
    key: Hashable  # in the compile cache, which alone keeps the program alive
    placement: Sharding | None
    traced: tuple[str, ...]
    pinned: tuple[tuple[str, Hashable], ...]
    outputs: tuple[tuple[str, int], ...]  # each with its place among the program's


class Shortcuts:
    def __init__(self, cache: CompileCache[Program]) -> None:
        self._cache = cache
        self._known: dict[Hashable, _Shortcut] = {}

    def run(
        self, form: Hashable, feeds: Mapping[str, Any], weights: WeightSource, waits: bool
    ) -> OrderedDict[str, Any] | None:
        """The outputs, if a call of this form has been here before."""
        if (shortcut := self._known.get(form)) is None:
            return None
        key, placement, traced, pinned, outputs = shortcut
        if pinned and any(keys.content(np.asarray(feeds[name])) != seen for name, seen in pinned):
            return None
        if (program := self._cache.find(key)) is None:
            return None
        with jax.enable_x64(True):
            arrays = weights.arguments(program.weights, placement)
            results = program.run(arrays, inputs := [feeds[name] for name in traced])
        named = OrderedDict()
        for name, index in outputs:
            named[name] = results[index]
        if program.causes and (waits or has_numpy(feeds)):
            program.raise_fault(results)
        wait_for_numpy_inputs(inputs, results)
        return named

    def note(self, form: Hashable, last: Launch) -> None:
        """Remember a call's last launch, provided that it did all the graph's work."""
        request, computed = last.request, last.program.computed
        graph = request.module.graph
        if request.stage.graph.nodes != graph.nodes or not {*graph.outputs}.issubset(computed):
            return
        if len(self._known) >= self._cache.info().maxsize:
            self._known.clear()
        pinned = tuple((name, keys.content(value)) for name, value in request.fixed.items())
        outputs = tuple((name, computed.index(name)) for name in graph.outputs)
        self._known[form] = _Shortcut(
            last.key, request.target.placement, tuple(request.traced), pinned, outputs
        )


def has_numpy(feeds: Mapping[str, Any]) -> bool:
    return np.ndarray in map(type, feeds.values())


def is_tracing() -> bool:
    return bool(get_opaque_trace_state() != _NOT_TRACING)


def plain_form(feeds: Mapping[str, Any]) -> Hashable | None:
    """The inputs' names, types and devices. None unless all are arrays, and nothing is traced."""
    if is_tracing():
        return None
    form: list[Hashable] = [jax.config.jax_default_device]
    for name, x in feeds.items():
        if type(x) is np.ndarray:
            form.append((name, x.shape, x.dtype))
        elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            form.append((name, x.shape, x.dtype, x.committed and x.sharding))
        else:
            return None
    return tuple(form)
