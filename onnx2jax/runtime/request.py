"""A stage with the inputs of one call, and the program that is compiled for exactly those."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.ir import Module
from onnx2jax.kernels.native.building import library_name
from onnx2jax.kernels.native.library import instruction_set
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.interpreter import interpret
from onnx2jax.lowering.values import is_host_only
from onnx2jax.padding import interpret_with_bounds
from onnx2jax.runtime import keys
from onnx2jax.runtime.planning import Stage
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.trace_store import STORE
from onnx2jax.runtime.tracing import Trace, trace_stage
from onnx2jax.runtime.weight_cache import WeightSource

#: `trace_stage`, or a function like it.
Tracer = Callable[[Module, Stage, Mapping[str, Any], Mapping[str, Any], Context], Trace]


@dataclass(slots=True)
class Request:
    module: Module
    stage: Stage
    #: The inputs whose values the program is made for, and those that are its arguments.
    fixed: dict[str, Any]
    traced: dict[str, Any]
    target: Target
    weights: WeightSource

    def key(self) -> Hashable:
        fixed = self.fixed
        parts = (
            self.stage.graph,
            self.stage.is_uncut,
            self.target,
            tuple(map(keys.form, self.traced.values())),
            tuple(zip(fixed, map(keys.content, fixed.values()), strict=True)) if fixed else (),
        )
        return frozenset([parts])  # unlike a tuple, it remembers its hash

    def build(self) -> Program:
        interpreter = interpret_with_bounds if self.stage.is_uncut else interpret
        return self.compiled(self.trace(partial(trace_stage, interpreter=interpreter)))

    def trace(self, tracer: Tracer, variant: object = None) -> Trace:
        """`variant` tells apart the traces that `tracer` may give for these inputs."""
        stage, options, target = self.stage, self.module.options, self.target
        for name, value in self.traced.items():
            # A sequence can stay on the host too, where a new length costs no compile.
            if is_host_only(value) or (isinstance(value, list) and not target.traced):
                need = NeedsHost("works on strings or maps, which XLA cannot hold")
                need.nodes.append(next(node for node in stage.graph.nodes if name in node.reads))
                raise need
        constants = {name: self.module.constants[name] for name in stage.graph.captures}
        # The program outlives the call, and the caller may write to a pinned array afterwards.
        known = constants | jax.tree.map(np.copy, self.fixed)
        ctx = target.context(options, stage.deciding)
        trace = partial(tracer, self.module, stage, known, self.traced, ctx)
        if target.platform and target.is_one_device and target.supply.held is None:
            library = target.native and (library_name(), instruction_set().name)
            choices = options, variant, target.cudnn, library
            return STORE.get(trace, known, self.traced, target.platform, stage, choices)
        return trace()

    def compiled(self, trace: Trace) -> Program:
        target = self.target
        donated = () if target.traced else self.stage.donatable & {*self.module.options.donate}
        program = Program(trace, self.traced, donated, target.platform)
        if program.computed and not target.traced:
            # Compiling here, where the cache lets one thread in, keeps the others from doing it.
            program.compile(self.weights, self.traced.values(), target.placement)
        return program

    def placed(self, array: Any) -> Any:
        """An argument to compile with. It decides the device of a program without weights."""
        placement = self.target.placement
        return array if placement is None else jax.device_put(array, placement)

    def detached(self) -> "Request":
        """One for the same program that outlives the caller's arrays."""

        def stand_in(x: Any) -> Any:
            zeros = np.zeros(x.shape, x.dtype)
            return self.placed(zeros) if getattr(x, "committed", False) else zeros

        traced = {name: jax.tree.map(stand_in, x) for name, x in self.traced.items()}
        fixed = {name: jax.tree.map(np.copy, x) for name, x in self.fixed.items()}
        return replace(self, fixed=fixed, traced=traced)
