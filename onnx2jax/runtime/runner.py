"""Running a module. The runner owns the caches, and is all that changes after a load."""

import copy
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from onnx2jax import passes
from onnx2jax.ir import RNG_KEY, Module
from onnx2jax.ir.inference import with_inputs
from onnx2jax.lowering.context import Export
from onnx2jax.lowering.faults import spoiled
from onnx2jax.passes.prepare.patches import Patches, as_input, with_patches
from onnx2jax.runtime import checkifying
from onnx2jax.runtime.advice import Advice
from onnx2jax.runtime.buckets.dimensions import check_names, warm_up_ranges
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.executor import Executor, Launch
from onnx2jax.runtime.explanations import FAILURES, explained
from onnx2jax.runtime.outputs import finished
from onnx2jax.runtime.params import Params
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.rng import key_data
from onnx2jax.runtime.shortcuts import Shortcuts, has_numpy, is_tracing, plain_form
from onnx2jax.runtime.target import Target, choose_target, with_kernels
from onnx2jax.runtime.weight_cache import WeightCache, WeightSource
from onnx2jax.support import forks


class _Variant(NamedTuple):
    """What about a call changes the module that it runs."""

    #: A default that is overridden is no constant.
    overridden: frozenset[str] = frozenset()
    patched: frozenset[str] = frozenset()
    params_apart: bool = False


class Runner:
    def __init__(self, module: Module) -> None:
        #: With the file's own nodes. Shapes, errors and warnings speak of these.
        self.module = module
        check_names(module, "buckets", module.options.buckets)
        self.programs = CompileCache[Program](module.options.cache_size)
        self.weights = WeightCache()
        self.params = Params(module.params)
        self._advice = Advice(module)
        self._shortcuts = Shortcuts(self.programs)
        #: The caller's functions, by the names of the tensors that they change.
        self.patches: Patches = {}
        self._export: Export | None = None
        self._usual = Executor(passes.optimize(module), self.programs)
        # One is of no use once its programs are gone.
        self._variants = CompileCache[Executor](module.options.cache_size)

    @property
    def optimized(self) -> Module:
        return self.optimized_for(self.weights)

    def optimized_for(self, weights: WeightSource, given: Collection[str] = ()) -> Module:
        """For calls that give these inputs, some of which may have defaults."""
        return self._executor(given, weights).module

    def call(
        self,
        given: Mapping[str, Any],
        weights: WeightSource,
        rng_key: Any,
        *,
        waits: bool = False,
    ) -> OrderedDict[str, Any]:
        """`run` on inputs as the user gave them. A call like an earlier one takes a shortcut."""
        forks.check()
        is_plain = not (weights.traced or weights.placed or self.patches) and rng_key is None
        form = plain_form(given) if is_plain else None
        try:
            if outputs := self._shortcuts.run(form, given, weights, waits):
                return outputs
        except FAILURES as error:
            raise explained(error, self.module, given) from error.__cause__
        feeds, last = self.module.signature.checked(given), deque[Launch](maxlen=1)
        outputs = self.run(feeds, weights, rng_key, last, waits=waits)
        converted = any(given.get(name, ()) is not feeds[name] for name in feeds)
        if form and last and not (converted or self.module.is_random):
            self._shortcuts.note(form, last[0])
        return outputs

    def run(
        self,
        feeds: Mapping[str, Any],
        weights: WeightSource,
        rng_key: Any = None,
        launched: MutableSequence[Launch] | None = None,
        *,
        may_pad: bool = True,
        waits: bool = False,
    ) -> OrderedDict[str, Any]:
        """Outputs by name. Each exact program that runs is added to `launched`.

        If the caller `waits` for them in any case, a fault is always raised.
        """
        compiled, executor = self.programs.misses, self._executor(feeds, weights)
        recorded = checkifying.is_recorded((*feeds.values(), rng_key, *weights.placed), weights)
        if recorded and not (self.module.is_random or self.patches):
            checkifying.show_nodes(executor, feeds, weights)
        else:  # within a trace, NumPy inputs are no reason to raise a fault
            waits = waits or has_numpy(feeds)
        with self._calling(feeds, weights, rng_key) as (inputs, target):
            if target.traced:
                self._advice.before_tracing(feeds, target, executor.module)
            values, fault = executor.run(
                inputs, weights, target, launched, may_pad=may_pad, waits=waits
            )
            named = zip(self.module.graph.outputs, values, strict=True)
            results = [finished(name, value, weights, target) for name, value in named]
            if fault:
                results = spoiled(fault[0], results, on_cpu=target.native)
            if target.traced and not weights.traced:
                self._advice.after_closing_over()
        if recorded:
            checkifying.show_outputs(results)
        if self.programs.misses != compiled and not target.traced:
            self._advice.after_compiling(executor.buckets.obstacles())
        # jit sorts a plain dict's keys, but keeps an OrderedDict's order.
        return OrderedDict(zip(self.module.graph.outputs, results, strict=True))

    def warm_up(
        self, feeds: Mapping[str, Any], weights: WeightSource, ranges: Mapping[str, Iterable[int]]
    ) -> None:
        """Compile for the feeds, or for each bucket that the named dimensions' `ranges` reach."""

        def compile_for(example: dict[str, Any]) -> None:
            with self._calling(example, weights, None) as (inputs, target):
                self._executor(feeds, weights).warm_up(inputs, weights, target, ranges.keys())

        warm_up_ranges(self.module, feeds, ranges, compile_for)

    def target(
        self, arguments: Iterable[Any], weights: WeightSource, *, traced: bool = False
    ) -> Target:
        """For a call that is about to run."""
        forks.check()
        forks.note_run()
        # A patch may close over traced values, which no argument shows.
        traced = traced or weights.traced or (bool(self.patches) and is_tracing())
        arguments = [*arguments, *weights.placed]
        target = choose_target(arguments, traced=traced)
        target = target._replace(supply=weights.supply(traced=target.traced), export=self._export)
        return with_kernels(target, self.module.options.kernels, [arguments, weights.tracers])

    def patched(self, patches: Patches) -> "Runner":
        """One with these patches in place of its own. It shares all of this one's caches."""
        runner = copy.copy(self)
        runner.patches = patches
        return runner

    def exporting(self, export: Export) -> "Runner":
        """One that runs each node through `export`. It shares only this one's weights."""
        runner = copy.copy(self)
        runner._export = export  # noqa: SLF001
        runner.programs = CompileCache[Program](self.module.options.cache_size)
        runner._usual = Executor(self._usual.module, runner.programs)  # noqa: SLF001
        runner._variants = CompileCache[Executor](1)  # noqa: SLF001
        return runner

    def _executor(self, feeds: Collection[str], weights: WeightSource) -> Executor:
        defaults = self.module.defaults
        overridden = defaults.intersection(feeds) if defaults else defaults
        variant = _Variant(overridden, frozenset(self.patches), weights.apart)
        if not any(variant):
            return self._usual

        def made() -> Executor:
            module = with_patches(with_inputs(self.module, overridden), variant.patched)
            module = passes.optimize(replace(module, params_apart=variant.params_apart))
            return Executor(module, self.programs)

        return self._variants.get(variant, made)

    @contextmanager
    def _calling(
        self, feeds: Mapping[str, Any], weights: WeightSource, rng_key: Any
    ) -> Iterator[tuple[Mapping[str, Any], Target]]:
        """Choose the target and set JAX up for it. A random key and patches join the inputs."""
        target = self.target((*feeds.values(), rng_key), weights)
        inputs = {**feeds, **as_input(self.patches)}
        if self.module.is_random:
            inputs[RNG_KEY] = key_data(rng_key, traced=target.traced)
        try:
            with target.set_up():
                yield inputs, target
        except FAILURES as error:
            raise explained(error, self.module, feeds) from error.__cause__
