"""Everything about a loaded model that does not change with its params."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from onnx2jax import passes
from onnx2jax.errors import InputError, LoadError, OperatorError
from onnx2jax.ir.feeds import Signature, suggestion
from onnx2jax.ir.limits import EXHAUSTION, Limits, reason
from onnx2jax.ir.nodes import Graph
from onnx2jax.ir.options import Options
from onnx2jax.ir.signature import bind_dimensions
from onnx2jax.lowering.context import RNG_KEY
from onnx2jax.passes.bounds import apply_bounds
from onnx2jax.passes.half_squares import widen_squares
from onnx2jax.passes.params import classify_constants
from onnx2jax.passes.rng_keys import thread_rng_keys
from onnx2jax.passes.string_labels import split_string_labels
from onnx2jax.passes.support import check_supported
from onnx2jax.reading.loading import Contents, ModelFile, parse_model
from onnx2jax.reading.selection import select_outputs
from onnx2jax.runtime import checkifying
from onnx2jax.runtime.buckets import Buckets, RecompileWatch
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.executor import Executor, Launch
from onnx2jax.runtime.narrowing import narrowing_risk
from onnx2jax.runtime.outputs import finished
from onnx2jax.runtime.params import Params
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.rng import key_data
from onnx2jax.runtime.shapes import Finding, survey
from onnx2jax.runtime.shortcuts import Shortcuts, plain_form
from onnx2jax.runtime.target import Target, choose_target
from onnx2jax.runtime.weight_cache import WeightCache, WeightSource
from onnx2jax.support import compat, forks
from onnx2jax.support.warning import warn

_PICKLE_FORMAT = 1
_COSTLY_TO_EMBED = 64 << 20
_FAILURES = (OperatorError, *EXHAUSTION)


class Engine:
    def __init__(self, file: ModelFile, options: Options) -> None:
        if options.outputs is not None:
            file = select_outputs(file, options.outputs)
        file = apply_bounds(file, options.bounds)
        check_supported(file.graph)
        self.file = file
        self.options = options
        self.signature = Signature(file.inputs, required=file.graph.inputs)
        self._defaults = frozenset(self.signature.specs.keys() & file.constants.keys())
        fixed = {name: x for name, x in file.constants.items() if name not in self._defaults}
        self.graph = thread_rng_keys(file.graph.pruned(), fixed)
        self.is_random = RNG_KEY in self.graph.inputs
        self.constants = classify_constants(self.graph, file.constants)
        self.graph = split_string_labels(self.graph, self.constants)
        self.params = Params(self.constants)
        self.weights = WeightCache()
        self.cache: CompileCache[Program] = CompileCache(options.cache_size)
        specs = self.signature.specs
        for name in options.donate:
            if name not in specs:
                raise InputError(
                    f"donate names the unknown input {name!r}.{suggestion(name, specs)}"
                )
        self._buckets = (
            Buckets(options.buckets, specs.values(), self.shapes) if options.buckets else None
        )
        self._recompiles = RecompileWatch(specs.values(), options.buckets)
        self._executors: dict[frozenset[str], Executor] = {}
        self._shortcuts = Shortcuts(self.cache)
        self._warned_of_narrowing = self._checked_embedding = False
        self._safe_to_narrow: set[str] = (
            set()
        )  # by the inputs' shapes, since a longer sum is larger
        self._lock = threading.Lock()
        self.executor({})

    def __reduce__(self) -> tuple[Any, ...]:
        contents = self.file.contents
        return restore, (_PICKLE_FORMAT, contents.skeleton, contents.arrays, asdict(self.options))

    def __deepcopy__(self, memo: object) -> "Engine":
        return self  # it is immutable, and pytrees compare it by identity

    def call(
        self, given: Mapping[str, Any], weights: WeightSource, rng_key: Any, placed: Sequence[Any]
    ) -> OrderedDict[str, Any]:
        """`run` on inputs as the user gave them. A call like an earlier one takes a shortcut."""
        forks.check()
        form = None if weights.traced or placed or rng_key is not None else plain_form(given)
        try:
            if outputs := self._shortcuts.run(form, given, weights):
                return outputs
        except _FAILURES as error:
            raise self._explained(error, given) from error.__cause__
        feeds, last = self.signature.checked(given), deque[Launch](maxlen=1)
        outputs = self.run(feeds, weights, rng_key, placed, last)
        converted = any(given.get(name, ()) is not feeds[name] for name in feeds)
        if form and last and not (converted or self._buckets or self.is_random):
            self._shortcuts.note(form, self.executor(feeds).graph, last[0])
        return outputs

    def run(
        self,
        feeds: dict[str, Any],
        weights: WeightSource,
        rng_key: Any,
        placed: Sequence[Any],
        launched: MutableSequence[Launch] | None = None,
    ) -> OrderedDict[str, Any]:
        """Outputs by name. `placed` are params that, like inputs, may decide the device.

        Each program that runs is added to `launched`, with its arguments.
        """
        if self._buckets:
            feeds, grown = self._buckets.padded(feeds)
        recorded = checkifying.is_recorded((*feeds.values(), rng_key, *placed), weights)
        if recorded and not self.is_random:
            checkifying.show_nodes(self.executor(feeds), feeds, weights)
        compiled = self.cache.misses
        with self._calling(feeds, weights, rng_key, placed) as target:
            values = self.executor(feeds).run(feeds, weights, target, launched)
            results = [finished(value, weights, target) for value in values]
            if target.traced:
                self._warn_of_tracing_costs(feeds, weights, target)
        if recorded:
            checkifying.show_outputs(results)
        if self.cache.misses != compiled and not target.traced:
            self._recompiles.note_compile(feeds)
        # jit sorts a plain dict's keys, but keeps an OrderedDict's order.
        outputs = OrderedDict(zip(self.graph.outputs, results, strict=True))
        if self._buckets:
            self._buckets.cut(outputs, feeds, grown)
        return outputs

    def warm_up(self, feeds: dict[str, Any], weights: WeightSource, placed: Sequence[Any]) -> None:
        feeds = self._buckets.padded(feeds)[0] if self._buckets else feeds
        with self._calling(feeds, weights, None, placed) as target:
            self.executor(feeds).warm_up(feeds, weights, target)

    def derived(self, rewrite: Callable[[Graph, Mapping[str, Any]], Graph]) -> "Engine":
        """An engine that runs a rewrite of the optimised graph, with the same weights and cache.

        Its inputs are not the user's, so it neither pads nor donates them.
        """
        base, engine = self.executor({}), object.__new__(Engine)
        vars(engine).update(vars(self), _shortcuts=Shortcuts(self.cache))
        engine.graph = rewrite(base.graph, base.constants)
        engine._buckets, engine._recompiles = None, RecompileWatch((), ())
        options = replace(self.options, donate=())
        engine._executors = {
            frozenset(): replace(base, graph=engine.graph, options=options, planners={})
        }
        return engine

    def survey(self, feeds: Mapping[str, Any]) -> dict[str, Finding]:
        """Findings for the graph as the file has it, before any fusion."""
        forks.check()
        graph, constants = self._overriding(self._defaults.intersection(feeds))
        inputs = {name: self._declared(name, value) for name, value in feeds.items()}
        if self.is_random:
            inputs[RNG_KEY] = jax.ShapeDtypeStruct((2, 2), np.uint32)
        try:
            return survey(graph, constants, inputs, self.options)
        except _FAILURES as error:
            raise self._explained(error, feeds) from error.__cause__

    def shapes(self, feeds: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        findings = self.survey(feeds)
        graph = self.file.graph
        named = {
            *graph.inputs,
            *graph.captures,
            *(x for node in graph.walk() for x in node.outputs),
        }
        return {name: found.shape for name, found in findings.items() if name in named}

    def executor(self, feeds: Mapping[str, Any]) -> Executor:
        """An initializer that is fed is no constant, so each set of them has its own graph."""
        overridden = self._defaults.intersection(feeds) if self._defaults else self._defaults
        if overridden not in self._executors:
            with self._lock:
                graph, constants = self._overriding(overridden)
                declared = {name: spec.dtype for name, spec in self.signature.specs.items()}
                graph = widen_squares(graph, constants, declared)
                graph = passes.optimize(graph, constants, self.options)
                executor = Executor(graph, constants, self.options, self.cache, {})
                self._executors.setdefault(overridden, executor)
        return self._executors[overridden]

    def _overriding(self, names: frozenset[str]) -> tuple[Graph, dict[str, Any]]:
        graph = replace(self.graph, inputs=(*self.graph.inputs, *sorted(names)))
        return graph, {name: x for name, x in self.constants.items() if name not in names}

    def _declared(self, name: str, value: Any) -> Any:
        """A tracer, which the caller's jit may have narrowed, as its declared shape and dtype."""
        spec = self.signature.specs.get(name)
        if spec is None or not isinstance(value, jax.core.Tracer):
            return value
        return jax.ShapeDtypeStruct(value.shape, spec.dtype or value.dtype)

    @contextmanager
    def _calling(
        self, feeds: dict[str, Any], weights: WeightSource, rng_key: Any, placed: Sequence[Any]
    ) -> Iterator[Target]:
        """Choose the target and set JAX up for it. A random model's key joins the feeds."""
        forks.check()
        forks.note_run()
        target = choose_target((*feeds.values(), rng_key, *placed), traced=weights.traced)
        if self.is_random:
            feeds[RNG_KEY] = key_data(rng_key, traced=target.traced)
        try:
            if target.traced:
                yield target
            else:
                with jax.core.eval_context(), jax.enable_x64(True):
                    yield target
        except _FAILURES as error:
            raise self._explained(error, feeds) from error.__cause__

    def _explained(self, error: Exception, feeds: Mapping[str, Any]) -> Exception:
        if not isinstance(error, OperatorError):
            return OperatorError(f"the model cannot run: {reason(error)}")
        # Exporters reuse names for unrelated axes, so a clash is only an error once a node fails.
        try:
            bind_dimensions(self.signature.specs.values(), feeds)
        except InputError as clash:
            return InputError(f"{clash} As they are, {error}")
        return error

    def _warn_of_tracing_costs(
        self, feeds: Mapping[str, Any], weights: WeightSource, target: Target
    ) -> None:
        shapes = repr(jax.tree.map(np.shape, dict(feeds)))
        if not (target.x64 or self._warned_of_narrowing or shapes in self._safe_to_narrow):
            graph, constants = self._overriding(self._defaults.intersection(feeds))
            if risk := narrowing_risk(graph, constants, self.survey(feeds)):
                self._warned_of_narrowing = True
                warn(risk)
            self._safe_to_narrow.add(shapes)
        if not weights.traced and not self._checked_embedding:
            self._checked_embedding = True
            size = sum(array.nbytes for array in self.file.contents.arrays)
            if size > _COSTLY_TO_EMBED and compat.embeds_closed_over_arrays():
                warn(
                    f"if a jitted function closes over this model, this version of JAX copies its "
                    f"{size >> 20} MB of weights into the program, and compiles slowly. Pass "
                    "model.freeze(...) as an argument, use jax 0.12, or set "
                    "JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1 before importing JAX."
                )


def restore(
    version: int, skeleton: bytes, arrays: Sequence[Any], options: dict[str, Any]
) -> Engine:
    """Pickles name this function, so it keeps its name, its place and its arguments."""
    if version > _PICKLE_FORMAT:
        raise LoadError(f"this model was pickled in format {version}. Upgrade onnx2jax to read it.")
    limits = Limits(**options.pop("limits"))
    return Engine(
        parse_model(Contents(skeleton, tuple(arrays)), limits), Options(**options, limits=limits)
    )
