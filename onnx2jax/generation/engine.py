"""Running a model's steps on a batch. An engine serves any of the model's params."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import jax
import jax.numpy as jnp

from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.generation.batching import for_batch
from onnx2jax.generation.interface import Interface
from onnx2jax.generation.prompts import is_traced
from onnx2jax.generation.steps import Form, Kind, Lengths, Result, Row, Step
from onnx2jax.generation.unpadded import at_true_lengths
from onnx2jax.generation.variants import UNSERVED, Choice, Variants
from onnx2jax.ir import Module
from onnx2jax.runtime.cache import CompileCache
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.interface = Interface.of(runner.module)
        self._runner = ref(runner)  # which is what keeps the engine alive
        self._steps: dict[tuple[Kind, Module], Step] = {}
        self._variants = CompileCache[Variants](runner.module.options.cache_size)

    @staticmethod
    def of(runner: Runner) -> "Engine":
        return _ENGINES.get(runner) or _ENGINES.setdefault(runner, Engine(runner))

    def run(
        self,
        kind: Kind,
        form: Form,
        rows: Row,
        source: int | None,
        weights: WeightSource,
        target: Target,
    ) -> Result:
        """A direct call uses up the states. `source` is as `Cache` has it."""
        runner = self._runner()
        assert runner is not None
        module = runner.optimized_for(weights)
        step = self._steps.get((kind, module)) or Step(kind, self.interface, module)
        step = self._steps.setdefault((kind, module), step)
        shapes = tuple((x.shape[1:], x.dtype) for x in jax.tree.leaves(rows))
        variants = self._variants.get((step, form, target, shapes), Variants)
        if runner.patches:
            variants.obstacle = "a patch must see its tensor at the true lengths"
        elif module.is_random:
            variants.obstacle = "the model draws random numbers"
        trace = partial(step.trace, form, rows, target)
        if is_traced((rows.new, rows.past)) or (target.traced and kind == "more"):
            choice, used = _among_all_lengths(variants, trace, kind, form, rows, source or 0)
        else:
            pairs = zip(rows.new.tolist(), rows.past.tolist(), strict=True)
            choice, _ = variants.chosen((Lengths(*pair, source or 0) for pair in pairs), trace)
            recomputes = target.traced and module.options.checkpoint and kind == "scores"
            if UNSERVED in (used := {*choice.variant.tolist()}) or recomputes:
                return at_true_lengths(runner, step, form, rows, source, weights, target)

        def build() -> Program:
            batched = for_batch(step, form, {index: variants.traces[index] for index in used})
            donated = () if target.traced else ("states",)
            program = Program(batched, ("choice", *Row._fields), donated, target.platform)
            if not target.traced:
                program.compile(weights, (choice, *rows), target.placement)
            return program

        program = runner.programs.get((variants, frozenset(used), len(rows.new)), build)
        arrays = weights.arguments(program.weights, target.placement)
        return Result(*program.run(arrays, [choice, *rows]))


_ENGINES: WeakKeyDictionary[Runner, Engine] = WeakKeyDictionary()


def _among_all_lengths(
    variants: Variants, trace: Any, kind: Kind, form: Form, rows: Row, source: int
) -> tuple[Choice, set[int]]:
    """Only the program will know a sequence's length, so it looks its choice up in a table."""
    if kind == "more":
        most, index = form.capacity - form.width, rows.past - 1
        cases = [Lengths(form.width, past, source) for past in range(1, most + 1)]
    else:
        cases, index = [Lengths(new + 1, 0, source) for new in range(form.width)], rows.new - 1
    table, error = variants.chosen(cases, trace)
    if variants.obstacle and UNSERVED in table.variant:
        raise DynamicShapeError(
            f"{variants.obstacle}, so one program cannot serve every length. Call generate and "
            "the decoder's methods outside jax.jit, jax.vmap and jax.grad."
        )
    if not (used := {*table.variant.tolist()} - {UNSERVED}):
        raise error or OperatorError(f"the model does not take {form.width} tokens at once.")
    at = jnp.clip(index, 0, len(cases) - 1)
    variant = jnp.where(at == index, jnp.asarray(table.variant)[at], UNSERVED)
    return Choice(variant, jnp.asarray(table.words)[at]), used  # type: ignore[arg-type]
