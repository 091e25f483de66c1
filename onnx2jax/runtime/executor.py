"""Running a graph's stages: compiled ones through the cache, host steps one node at a time."""

from collections.abc import Collection, Hashable, Mapping, MutableSequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import DynamicShapeError, InputError
from onnx2jax.ir import Graph, Module
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.evaluate import evaluate
from onnx2jax.lowering.values import is_host_only, is_known, is_small, is_symbolic
from onnx2jax.passes.tune import late_errors
from onnx2jax.runtime import keys
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.dependencies import OPAQUE
from onnx2jax.runtime.explanations import dynamic_shape_error
from onnx2jax.runtime.planning import Planner, Stage
from onnx2jax.runtime.program import Program, wait_for_numpy_inputs
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.trace_store import STORE
from onnx2jax.runtime.tracing import trace_stage
from onnx2jax.runtime.weight_cache import WeightSource

_MOST_LESSONS = 1024


class Launch(NamedTuple):
    module: Module
    stage: Stage
    key: Hashable
    target: Target
    program: Program
    weights: list[jax.Array]
    traced: Mapping[str, Any]
    fixed: Mapping[str, Any]


class Executor:
    """Runs an optimised module, and the subgraphs of those of its nodes that are host steps."""

    def __init__(self, module: Module, programs: CompileCache[Program]) -> None:
        self.module = module
        self.programs = programs
        self._planners: dict[Graph, Planner] = {}
        #: What tracing has found, by the signature of the call. It need not hold for another.
        self.lessons: dict[Hashable, Planner] = {}

    def planner(self, graph: Graph) -> Planner:
        """The one that knows only what the lowerings declare."""
        if graph not in self._planners:
            is_main = graph.outputs == self.module.graph.outputs
            self._planners.setdefault(graph, Planner(graph, self.module.constants, is_main))
        return self._planners[graph]

    def run(
        self,
        inputs: Mapping[str, Any],
        weights: WeightSource,
        target: Target,
        launched: MutableSequence[Launch] | None = None,
    ) -> list[Any]:
        """The outputs. Each program that runs is added to `launched`, with its arguments."""
        call = _Call(self, weights, target, launched=launched)
        try:
            outputs = call.run(self.module.graph, inputs, frozenset())
        except DynamicShapeError:
            if not (target.traced and late_errors.ALLOWED.get() and self._failing_late):
                raise
            outputs = call.run(self._failing_late, inputs, frozenset())
        call.wait()
        return outputs

    def warm_up(self, inputs: Mapping[str, Any], weights: WeightSource, target: Target) -> None:
        """Compile the first stage, which is all that shapes alone determine."""
        _Call(self, weights, target, compile_only=True).run(self.module.graph, inputs, frozenset())

    @cached_property
    def _failing_late(self) -> Graph | None:
        return late_errors.with_late_errors(self.module.graph)


@dataclass(slots=True)
class _Call:
    executor: Executor
    weights: WeightSource
    target: Target
    compile_only: bool = False
    launched: MutableSequence[Launch] | None = None
    #: The inputs and outputs of the last program. It runs while the next step is prepared.
    running: tuple[list[Any], list[Any]] | None = None

    def wait(self) -> None:
        if self.running and not self.target.traced:
            wait_for_numpy_inputs(*self.running)

    def run(self, graph: Graph, inputs: Mapping[str, Any], known: frozenset[str]) -> list[Any]:
        lessons = self.executor.lessons
        learnt = lessons.get(self._signature(graph, inputs, known)) if lessons else None
        planner = first = learnt or self.executor.planner(graph)
        while True:
            try:
                outputs = self._run_plan(planner, dict(inputs), known)
            except NeedsHost as need:
                if (wiser := planner.learning(need)) is None:
                    raise dynamic_shape_error(need, planner) from need.__cause__
                planner = wiser
                continue
            if planner is not first:
                if len(lessons) >= _MOST_LESSONS:
                    lessons.clear()
                lessons[self._signature(graph, inputs, known)] = planner
            return outputs

    def _signature(
        self, graph: Graph, inputs: Mapping[str, Any], known: frozenset[str]
    ) -> Hashable:
        """All that the first attempt to trace the graph depends on."""
        values = dict(inputs)
        fixed = {*known, *self._pin(self.executor.planner(graph), values)}
        if not self.target.traced:  # a sequence then stays on the host, whatever it holds
            values = {name: [] if isinstance(x, list) else x for name, x in values.items()}
        parts = (
            (name, keys.content(x) if name in fixed else keys.form(x), self._can_pin(x))
            for name, x in values.items()
        )
        return graph, self.target, *parts

    def _run_plan(
        self, planner: Planner, values: dict[str, Any], given: frozenset[str]
    ) -> list[Any]:
        pinned = self._pin(planner, values)
        known = {*given, *pinned}
        for stage in planner.plan(frozenset(known)):
            if stage.on_host:
                if self.compile_only:
                    return []
                self._run_on_host(stage, values, known)
            else:
                self._run_compiled(stage, values, known, planner)
                if self.compile_only:
                    return []
        constants = self.executor.module.constants
        return [
            values[name] if name in values else constants[name] for name in planner.graph.outputs
        ]

    def _pin(self, planner: Planner, values: dict[str, Any]) -> list[str]:
        """Choose the inputs whose values to specialise on, and fetch them."""
        groups: Collection[frozenset[str]] = planner.pinnable
        if self.target.traced:
            groups = [*planner.pinnable_when_traced]
            if not planner.is_main:  # a loop needs its body's condition
                groups += [planner.sources[name] - {OPAQUE} for name in planner.graph.outputs]
        pinned: list[str] = []
        for group in groups:
            if all(self._can_pin(values[name]) for name in group):
                pinned.extend(group)
        values.update((name, np.asarray(values[name])) for name in pinned)
        return pinned

    def _can_pin(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray | jax.Array) or isinstance(value, jax.core.Tracer):
            return False
        if self.target.traced:
            return not is_host_only(value)
        # A flag or a rate joins the cache key. Data would compile again for each of its values.
        return value.size == 1 and value.dtype.kind in "biu"

    def _context(self) -> Context:
        return Context(self.executor.module.options, self.target.platform, self.weights.held)

    def _run_on_host(self, stage: Stage, values: dict[str, Any], known: set[str]) -> None:
        module = self.executor.module

        def run_graph(graph: Graph, inputs: dict[str, Any], ctx: Context) -> list[Any]:
            variables = {name: inputs[name] for name in inputs if name not in module.constants}
            variables = {name: ctx.plain(value) for name, value in variables.items()}
            return self.run(graph, variables, frozenset(known.intersection(graph.captures)))

        def fetch(weight: Any) -> jax.Array:
            return self.weights.arrays([weight], self.target.placement)[0]

        ctx = replace(self._context(), fetch=fetch, run_graph=run_graph, eager=True)
        values.update((name, module.constants[name]) for name in stage.graph.captures)
        with module.options.tracing(ctx.platform):
            for node in stage.graph.nodes:
                results = evaluate(node, values, ctx)
                values.update((name, ctx.plain(value)) for name, value in results.items())

    def _run_compiled(
        self, stage: Stage, values: dict[str, Any], known: set[str], planner: Planner
    ) -> None:
        for name, node in stage.needed.items():
            if isinstance(values[name], jax.core.Tracer | jax.ShapeDtypeStruct):
                need = NeedsHost(
                    f"has a result whose shape depends on the values of {name!r}", name
                )
                need.nodes.append(node)
                raise dynamic_shape_error(need, planner)
            if not is_known(values[name]):
                values[name] = np.asarray(values[name])
        fixed, traced = {}, {}
        for name in stage.graph.inputs:
            value = values[name]
            if name in known or name in stage.needed or is_symbolic(value):
                fixed[name] = value
            else:
                traced[name] = value if self.target.x64 else _narrowed(name, value)
        parts = (
            stage.graph,
            self.target,
            self.weights.held,
            tuple(map(keys.form, traced.values())),
            tuple(zip(fixed, map(keys.content, fixed.values()), strict=True)) if fixed else (),
        )
        key = frozenset([parts])  # unlike a tuple, it remembers its hash
        program = self.executor.programs.get(key, lambda: self._build(stage, fixed, traced))
        if self.compile_only:
            return
        weights = self.weights.arguments(program.weights, self.target.placement)
        if program.computed:
            if self.launched is not None:
                self.launched.append(
                    Launch(
                        self.executor.module,
                        stage,
                        key,
                        self.target,
                        program,
                        weights,
                        traced,
                        fixed,
                    )
                )
            self.wait()
            outputs = program.run(weights, inputs := [*traced.values()])
            self.running = inputs, outputs
            values.update(zip(program.computed, outputs, strict=True))
        if program.known:
            values.update(program.known)
            known.update(name for name, value in program.known.items() if is_small(value))

    def _build(self, stage: Stage, fixed: dict[str, Any], traced: dict[str, Any]) -> Program:
        for name, value in traced.items():
            # A sequence can stay on the host too, where a new length costs no compile.
            if is_host_only(value) or (isinstance(value, list) and not self.target.traced):
                need = NeedsHost("works on strings or maps, which XLA cannot hold")
                need.nodes.append(next(node for node in stage.graph.nodes if name in node.reads))
                raise need
        constants = {name: self.executor.module.constants[name] for name in stage.graph.captures}
        options, target = self.executor.module.options, self.target
        donated = () if target.traced else stage.donatable.intersection(options.donate)
        # The program outlives the call, and the caller may write to a pinned array afterwards.
        known = constants | jax.tree.map(np.copy, fixed)
        trace = partial(
            trace_stage, stage, known, traced, replace(self._context(), deciding=stage.deciding)
        )
        if target.platform and target.is_one_device and self.weights.held is None:
            traced_stage = STORE.get(trace, known, traced, target.platform, stage, options)
        else:
            traced_stage = trace()
        program = Program(traced_stage, traced, donated, target.platform)
        if program.computed and not target.traced:
            # Compiling here, where the cache lets one thread in, keeps the others from doing it.
            program.compile(self.weights, traced.values(), target.placement)
        return program


def _narrowed(name: str, value: Any) -> Any:
    try:
        narrow = partial(dtypes.narrow, open_ends=False)  # an input's may be data
        return jax.tree.map(lambda x: narrow(x) if isinstance(x, np.ndarray) else x, value)
    except OverflowError as error:
        raise InputError(f"in {name!r}, {error}") from error
