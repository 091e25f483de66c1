"""Everything about a loaded model that does not change with its params."""

import copy
import secrets
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import passes
from onnx2jax.errors import InputError, Onnx2JaxWarning, OperatorError
from onnx2jax.graph.feeds import Signature
from onnx2jax.graph.loading import ModelFile
from onnx2jax.graph.nodes import Graph
from onnx2jax.graph.signature import bind_dimensions
from onnx2jax.lowering import Weight
from onnx2jax.lowering.context import RNG_KEY
from onnx2jax.lowering.options import Options
from onnx2jax.lowering.static import is_host_only, to_jax
from onnx2jax.passes.params import classify_constants
from onnx2jax.passes.rng_keys import thread_rng_keys
from onnx2jax.passes.support import check_supported
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.executor import Executor
from onnx2jax.runtime.narrowing import narrowing_risk
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.survey import Finding, survey
from onnx2jax.runtime.target import Target, choose_target
from onnx2jax.runtime.weight_cache import WeightCache


class Engine:
    def __init__(self, file: ModelFile, options: Options, cache_size: int) -> None:
        check_supported(file.graph)
        self.file = file
        self.options = options
        self.signature = Signature(file.inputs, defaults=file.constants)
        self._defaults = frozenset(self.signature.specs.keys() & file.constants.keys())
        fixed = {name: x for name, x in file.constants.items() if name not in self._defaults}
        self.graph = thread_rng_keys(file.graph.pruned(), fixed)
        self.constants = classify_constants(self.graph, file.constants)
        weights = (value for value in self.constants.values() if isinstance(value, Weight))
        self.params = {weight.param: weight for weight in weights if weight.param}
        self.weights = WeightCache()
        self.cache: CompileCache[Program] = CompileCache(cache_size)
        self._is_random = RNG_KEY in self.graph.inputs
        self._executors: dict[frozenset[str], Executor] = {}
        self._narrowing_checked = False
        self._lock = threading.Lock()
        self._executor({})

    def run(
        self, feeds: dict[str, Any], weights: WeightCache, rng_key: Any, placed: Sequence[Any]
    ) -> OrderedDict[str, Any]:
        """Outputs by name. `placed` are params that, like inputs, may decide the device."""
        target = choose_target((*feeds.values(), rng_key, *placed), traced=weights.traced)
        if self._is_random:
            feeds[RNG_KEY] = _key_data(rng_key, target)
        try:
            if not target.traced:
                with jax.core.eval_context(), jax.enable_x64(True):
                    return self._outputs(feeds, weights, target)
            if not target.x64 and not self._narrowing_checked:
                self._check_narrowing(feeds)
            return self._outputs(feeds, weights, target)
        except OperatorError as error:
            raise self._explained(error, feeds) from error.__cause__

    def warm_up(self, feeds: dict[str, Any], weights: WeightCache, placed: Sequence[Any]) -> None:
        target = choose_target((*feeds.values(), *placed), traced=False)
        if self._is_random:
            feeds[RNG_KEY] = _key_data(None, target)
        try:
            with jax.core.eval_context(), jax.enable_x64(True):
                self._executor(feeds).warm_up(feeds, weights, target)
        except OperatorError as error:
            raise self._explained(error, feeds) from error.__cause__

    def derived(self, rewrite: Callable[[Graph, Mapping[str, Any]], Graph]) -> "Engine":
        """An engine that runs a rewrite of the optimised graph, with the same weights and cache."""
        base, engine = self._executor({}), copy.copy(self)
        engine.graph = rewrite(base.graph, base.constants)
        engine._executors = {frozenset(): replace(base, graph=engine.graph, planners={})}
        return engine

    def survey(self, feeds: Mapping[str, Any]) -> dict[str, Finding]:
        """Findings for the graph as the file has it, before any fusion."""
        graph, constants = self._overriding(self._defaults.intersection(feeds))
        inputs = {name: self._declared(name, value) for name, value in feeds.items()}
        if self._is_random:
            inputs[RNG_KEY] = jax.ShapeDtypeStruct((2, 2), np.uint32)
        try:
            return survey(graph, constants, inputs, self.options)
        except OperatorError as error:
            raise self._explained(error, feeds) from error.__cause__

    def _declared(self, name: str, value: Any) -> Any:
        """A tracer, which the caller's jit may have narrowed, as its declared shape and dtype."""
        spec = self.signature.specs.get(name)
        if spec is None or not isinstance(value, jax.core.Tracer):
            return value
        return jax.ShapeDtypeStruct(value.shape, spec.dtype or value.dtype)

    def _outputs(
        self, feeds: Mapping[str, Any], weights: WeightCache, target: Target
    ) -> OrderedDict[str, Any]:
        def finished(value: Any) -> Any:
            if isinstance(value, jax.Array) or value is None or isinstance(value, dict):
                return value
            if isinstance(value, list):
                return [finished(item) for item in value]
            if isinstance(value, Weight):
                return weights.arrays([value], target.placement)[0]
            # A copy, since the array may be a cached constant or the caller's own input.
            return value.copy() if is_host_only(value) else _on_device(value.copy(), target)

        outputs = self._executor(feeds).run(feeds, weights, target)
        # jit sorts a plain dict's keys, but keeps an OrderedDict's order.
        return OrderedDict(zip(self.graph.outputs, map(finished, outputs), strict=True))

    def _executor(self, feeds: Mapping[str, Any]) -> Executor:
        """An initializer that is fed is no constant, so each set of them has its own graph."""
        overridden = self._defaults.intersection(feeds) if self._defaults else self._defaults
        if overridden not in self._executors:
            with self._lock:
                graph, constants = self._overriding(overridden)
                graph = passes.optimize(graph, constants, self.options)
                executor = Executor(graph, constants, self.options, self.cache, {})
                self._executors.setdefault(overridden, executor)
        return self._executors[overridden]

    def _overriding(self, names: frozenset[str]) -> tuple[Any, dict[str, Any]]:
        graph = replace(self.graph, inputs=(*self.graph.inputs, *sorted(names)))
        return graph, {name: x for name, x in self.constants.items() if name not in names}

    def _explained(self, error: OperatorError, feeds: Mapping[str, Any]) -> Exception:
        # Exporters reuse names for unrelated axes, so a clash is only an error once a node fails.
        try:
            bind_dimensions(self.signature.specs.values(), feeds)
        except InputError as clash:
            return InputError(f"{clash} As they are, {error}")
        return error

    def _check_narrowing(self, feeds: Mapping[str, Any]) -> None:
        risk = narrowing_risk(self.graph, self.constants, self.survey(feeds))
        self._narrowing_checked = True
        if risk:
            warnings.warn(risk, Onnx2JaxWarning, stacklevel=4)


def _on_device(array: Any, target: Target) -> jax.Array:
    try:
        return (
            jax.device_put(to_jax(array), target.placement) if target.placement else to_jax(array)
        )
    except OverflowError as error:
        raise InputError(f"in a constant output, {error}") from error


def _key_data(rng_key: Any, target: Target) -> Any:
    """Two raw keys: one for nodes without a `seed` attribute, and one for those with."""
    if rng_key is None:
        if target.traced:
            warnings.warn(
                "the model draws random numbers, and a jitted function will repeat the same ones "
                "in every call. Pass rng_key=jax.random.key(...) as one of its arguments.",
                Onnx2JaxWarning,
                stacklevel=4,
            )
        return np.array([[secrets.randbits(32), secrets.randbits(32)], [0, 0]], np.uint32)
    try:
        return jnp.stack([jax.random.bits(rng_key, (2,), np.uint32)] * 2)
    except (TypeError, ValueError) as error:
        raise InputError(f"rng_key must be one key from jax.random.key: {error}") from error
