"""Running a graph's stages: compiled ones through the cache, host steps one node at a time."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableSequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.ir import Graph, Module, Node, Weight
from onnx2jax.kernels import checks
from onnx2jax.kernels.pieces import FEW
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.evaluate import evaluate
from onnx2jax.lowering.faults import Fault, Faults
from onnx2jax.lowering.values import is_host_only, is_known, is_small, is_symbolic
from onnx2jax.padding import NoRule
from onnx2jax.passes.prepare.patches import PATCHES
from onnx2jax.passes.tune import late_errors
from onnx2jax.runtime import keys
from onnx2jax.runtime.buckets import Buckets, is_padded
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.dependencies import OPAQUE
from onnx2jax.runtime.explanations import blaming_patches, dynamic_shape_error, idle_checkpoint
from onnx2jax.runtime.planning import Planner, Stage
from onnx2jax.runtime.program import Program, wait_for_numpy_inputs
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource
from onnx2jax.support.alignment import aligned_copy
from onnx2jax.support.warning import warn

_MOST_LESSONS = 1024
_CHEAP_TO_COPY = 4096  # bytes


class Launch(NamedTuple):
    """One run of an exact program."""

    request: Request
    key: Hashable
    program: Program
    weights: list[jax.Array]


class Executor:
    """Runs an optimised module, and the subgraphs of those of its nodes that are host steps."""

    def __init__(self, module: Module, programs: CompileCache[Program]) -> None:
        self.module = module
        self.programs = programs
        self.buckets = Buckets(module, programs)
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
        *,
        may_pad: bool = True,
        waits: bool = False,
    ) -> tuple[list[Any], Fault | None]:
        """The outputs, and a traced call's fault. A direct one raises its own, if it `waits`.

        Each exact program that runs is added to `launched`.
        """
        call = _Call(self, weights, target, launched=launched, may_pad=may_pad, waits=waits)
        try:
            outputs = call.run(self.module.graph, inputs, frozenset())
        except DynamicShapeError as error:
            if not target.traced:
                raise
            outputs = self._as_a_last_resort(call, inputs, error)
        call.wait()
        return outputs, call.faults.first

    def warm_up(
        self,
        inputs: Mapping[str, Any],
        weights: WeightSource,
        target: Target,
        dimensions: Collection[str],
    ) -> None:
        """Compile the first stage, which is all that shapes alone determine.

        The named `dimensions` are padded to their buckets.
        """
        _Call(self, weights, target, warming=dimensions).run(self.module.graph, inputs, frozenset())

    def _as_a_last_resort(
        self, call: "_Call", inputs: Mapping[str, Any], error: DynamicShapeError
    ) -> list[Any]:
        """Under a transformation, where the graph cannot be cut."""
        graphs = [self.module.graph]
        if not call.target.export and self._failing_late:
            graphs.append(self._failing_late)
            try:
                return call.run(self._failing_late, inputs, frozenset())
            except DynamicShapeError as later:
                error = later
        # A padded tensor cannot pass a patch, so all its uses must be before one or after it.
        patches = inputs.get(PATCHES, ())
        for graph, late in product(graphs, (False, True) if patches else (False,)):
            try:
                outputs = call.run_with_bounds(graph, inputs, late=late)
            except (NoRule, NeedsHost, OperatorError, ValueError):
                continue
            if self.module.options.checkpoint:
                warn(idle_checkpoint(error, graph))
            return outputs
        raise blaming_patches(error, patches) from error.__cause__

    @cached_property
    def _failing_late(self) -> Graph | None:
        return late_errors.with_late_errors(self.module.graph)


@dataclass(slots=True)
class _Call:
    executor: Executor
    weights: WeightSource
    target: Target
    #: If the call only compiles: the dimensions to pad.
    warming: Collection[str] | None = None
    launched: MutableSequence[Launch] | None = None
    may_pad: bool = True
    #: Whether it waits for its results in any case, and so can raise a fault.
    waits: bool = False
    #: Under a transformation: those of the host's steps, and of the programs with negative codes.
    faults: Faults = field(default_factory=partial(Faults, show=checks.check))
    #: The inputs and outputs of the last program. It runs while the next step is prepared.
    running: tuple[list[Any], list[Any]] | None = None
    #: The large NumPy arrays that the host's loops are reading, by their ids. Each has its copy on
    #: the device, once a program has needed it. JAX would otherwise copy it in each iteration.
    resident: dict[int, jax.Array | None] = field(default_factory=dict)

    def wait(self) -> None:
        if self.running and not self.target.traced:
            wait_for_numpy_inputs(*self.running)

    def run(self, graph: Graph, inputs: Mapping[str, Any], known: frozenset[str]) -> list[Any]:
        lessons = self.executor.lessons
        habit = graph, self.target
        learnt = lessons.get(self._signature(graph, inputs, known)) if lessons else None
        if lessons and self.warming is None:
            learnt = learnt or lessons.get(habit)
        planner = first = learnt or self.executor.planner(graph)
        while True:
            try:
                outputs = self._run_plan(planner, planner.plan, dict(inputs), known)
            except NeedsHost as need:
                if (wiser := planner.learning(need)) is None:
                    raise dynamic_shape_error(need, planner) from need.__cause__
                planner = wiser
                continue
            if planner is not first:
                if len(lessons) >= _MOST_LESSONS:
                    lessons.clear()
                # A direct call is right with any plan, so a cut that two have needed stays.
                if not self.target.traced and any(x is planner for x in lessons.copy().values()):
                    lessons[habit] = planner
                lessons[self._signature(graph, inputs, known)] = planner
            return outputs

    def run_with_bounds(self, graph: Graph, inputs: Mapping[str, Any], *, late: bool) -> list[Any]:
        """With each size that depends on values padded to its bound, in place of a cut."""
        planner = self.executor.planner(graph)
        plan = partial(planner.bounded, late=late)
        return self._run_plan(planner, plan, dict(inputs), frozenset())

    def _signature(
        self, graph: Graph, inputs: Mapping[str, Any], known: frozenset[str]
    ) -> Hashable:
        """All that the first attempt to trace the graph depends on."""
        values = dict(inputs)
        fixed = {*known, *self._pin(self.executor.planner(graph), values)}
        # In a direct call a sequence stays on the host, whatever it holds.
        values = {name: _head(x, FEW if self.target.traced else 0) for name, x in values.items()}
        parts = (
            (name, keys.content(x) if name in fixed else keys.form(x), self._can_pin(x))
            for name, x in values.items()
        )
        return graph, self.target, *parts

    def _run_plan(
        self,
        planner: Planner,
        plan: Callable[[frozenset[str]], tuple[Stage, ...]],
        values: dict[str, Any],
        given: frozenset[str],
    ) -> list[Any]:
        pinned = self._pin(planner, values)
        known = {*given, *pinned}
        stages = plan(frozenset(known))
        if len(stages) > 1 or any(stage.on_host for stage in stages):
            self.waits = True
        for stage in stages:
            if stage.on_host:
                if self.warming is not None:
                    return []
                self._run_on_host(stage, values, known)
            else:
                self._run_compiled(stage, values, known, planner)
                if self.warming is not None:
                    return []
        return self._results(planner.graph, values)

    def _results(self, graph: Graph, values: Mapping[str, Any]) -> list[Any]:
        constants = self.executor.module.constants
        return [values[name] if name in values else constants[name] for name in graph.outputs]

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

    def _run_on_host(self, stage: Stage, values: dict[str, Any], known: set[str]) -> None:
        module = self.executor.module

        def run_graph(graph: Graph, inputs: dict[str, Any], ctx: Context) -> list[Any]:
            variables = {name: inputs[name] for name in inputs if name not in module.constants}
            variables = {name: ctx.plain(value) for name, value in variables.items()}
            with jax.enable_x64(self.target.x64):
                call = self if ctx.faults.are_kept else replace(self, faults=ctx.faults)
                return call.run(graph, variables, frozenset(known.intersection(graph.captures)))

        def fetch(weight: Any) -> jax.Array:
            return self.weights.arrays([weight], self.target.placement)[0]

        ctx = self.target._replace(native=False, cudnn=False).context(module.options, ())
        ctx = replace(ctx, fetch=fetch, run_graph=run_graph, eager=True, faults=self.faults)
        values.update((name, module.constants[name]) for name in stage.graph.captures)

        def results(node: Node) -> dict[str, Any]:
            return {name: ctx.plain(y) for name, y in evaluate(node, values, ctx).items()}

        def exactly(node: Node) -> dict[str, Any]:
            """Such a node only moves values, but it must move all their bits."""
            read = jax.tree.leaves([_head(values[name], 1) for name in node.reads])
            if not any(isinstance(x, jax.Array | Weight) and dtypes.is_wide(x.dtype) for x in read):
                with suppress(dtypes.Needs64Bits):
                    return results(node)
            with jax.enable_x64(True):
                return results(node)

        with module.options.tracing(ctx.platform):
            for node in stage.graph.nodes:
                with self._keeping_on_device(node, values):
                    values.update(results(node) if self.target.x64 else exactly(node))
                if self.target.traced and node.is_op("SequenceLength"):  # it may decide a shape
                    known.update(node.outputs)

    @contextmanager
    def _keeping_on_device(self, node: Node, values: Mapping[str, Any]) -> Iterator[None]:
        """What the node reads is copied once, for all the programs of its subgraphs."""
        reads = map(values.get, node.reads if node.subgraphs and not self.target.traced else ())
        large = {id(x) for x in reads if isinstance(x, np.ndarray) and x.nbytes > _CHEAP_TO_COPY}
        self.resident.update(added := dict.fromkeys(large - self.resident.keys()))
        try:
            yield
        finally:
            for key in added:
                del self.resident[key]

    def _argument(self, value: Any) -> Any:
        """The value as a program takes it."""
        if (copy := self.resident.get(id(value))) is not None:
            return copy
        x = value if self.target.x64 else jax.tree.map(_handed_over, value)
        if id(value) in self.resident and not is_host_only(value):
            if isinstance(x, np.ndarray):  # the caller may refill its own before JAX has read it
                x = jax.device_put(aligned_copy(x), self.target.placement)
            self.resident[id(value)] = x
        return x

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
                traced[name] = self._argument(value)
        request = Request(self.executor.module, stage, fixed, traced, self.target, self.weights)
        if self.warming is not None:
            self._warm_up(request, self.warming)
            return
        computed, settled = self._outputs(request)
        values.update(computed)
        if settled:
            values.update(settled)
            known.update(name for name, value in settled.items() if is_small(value))

    def _outputs(self, request: Request) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Those that the stage's program computes, and those that tracing has settled."""
        programs, buckets, key = self.executor.programs, self.executor.buckets, request.key()
        if (program := programs.find(key)) is None:
            if self.may_pad and (outputs := buckets.run(request)):
                return outputs
            program = programs.get(key, request.build)
            buckets.note(request)
        if not program.computed:
            return {}, program.known
        weights = self.weights.arguments(program.weights, self.target.placement)
        if self.launched is not None:
            self.launched.append(Launch(request, key, program, weights))
        self.wait()
        results = program.run(weights, inputs := [*request.traced.values()])
        self.running = inputs, results
        if program.causes and self.target.traced:
            self.faults.add((-results[-1][0],))
        elif program.causes and self.waits and self.faults.are_kept:
            program.raise_fault(results)
        return dict(zip(program.computed, results, strict=True)), program.known

    def _warm_up(self, request: Request, dimensions: Collection[str]) -> None:
        if not self.executor.buckets.warm_up(request, dimensions):
            self.executor.programs.get(request.key(), request.build, spare=is_padded)


def _head(value: Any, count: int) -> Any:
    """A loop cannot afford to go over all of a sequence in each step."""
    return value[:count] if isinstance(value, list) else value


def _handed_over(x: Any) -> Any:
    """With x64 off, JAX would cut a wide NumPy array. One whose values need no more is made narrow.

    A JAX array is wide if the signature has made it so, as it does int32 token ids.
    """
    if not dtypes.is_wide(getattr(x, "dtype", None)) or isinstance(x, jax.core.Tracer):
        return x
    sharding = x.sharding if getattr(x, "committed", False) else None
    if dtypes.is_integer(x.dtype) and dtypes.fits_32_bits(array := np.asarray(x)).all():
        x = array.astype(dtypes.narrower(x.dtype))
        return x if sharding is None else jax.device_put(x, sharding)
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.device_put(np.array(x), sharding)
