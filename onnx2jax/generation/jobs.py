"""A step with the arguments of one call: choosing its variants, compiling it and running it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.generation import bursts
from onnx2jax.generation.batching import for_batch
from onnx2jax.generation.prompts import is_traced
from onnx2jax.generation.steps import Form, Lengths, Result, Row, Step
from onnx2jax.generation.unpadded import at_true_lengths
from onnx2jax.generation.variants import UNSERVED, Choice, Variants
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.tracing import abstract
from onnx2jax.runtime.weight_cache import WeightSource


@dataclass(frozen=True)
class Job:
    """A direct call uses up the states."""

    runner: Runner
    step: Step
    variants: Variants
    form: Form
    rows: Row
    #: As `Cache` has it.
    source: int | None
    weights: WeightSource
    target: Target

    def run(self, meanwhile: Callable[[Result], object] | None = None) -> Result:
        """If it has to compile, it first gives `meanwhile` the shapes of its result."""
        rows, kind, is_direct = self.rows, self.step.kind, not self.target.traced
        if is_traced((rows.new, rows.past)) or (kind == "more" and not is_direct):
            return Result(*self._launch(*self._among_all_lengths()))
        choice, _ = self._chosen(zip(rows.new.tolist(), rows.past.tolist(), strict=True))
        recomputes = kind == "scores" and self.step.module.options.checkpoint and not is_direct
        if UNSERVED in choice.variant or recomputes:
            call = self.form, rows, self.source, self.weights, self.target
            return at_true_lengths(self.runner, self.step, *call)
        return Result(*self._launch(choice, choice.variant, meanwhile=meanwhile))

    def burst(self, burst: bursts.Burst, *, only_compiles: bool = False) -> bursts.Taken | None:
        """As many of its steps as padded programs serve. None if that is none."""
        pasts = self.rows.past[:, None] + np.arange(burst.count)
        flat, _ = self._chosen((1, past) for past in pasts.ravel().tolist())
        variant = flat.variant.reshape(pasts.shape).T
        if not (count := int((variant != UNSERVED).all(1).cumprod().sum())):
            return None
        steps = np.minimum(np.arange(bursts.LONGEST), count - 1)
        words = flat.words.reshape(*pasts.shape, flat.words.shape[1]).swapaxes(0, 1)
        choices, burst = Choice(variant[steps], words[steps]), burst._replace(count=np.int32(count))
        if only_compiles:
            self._program(choices, choices.variant, burst)
            return None
        return bursts.Taken(*self._launch(choices, choices.variant, burst))

    def _chosen(self, pairs: Iterable[tuple[int, int]]) -> tuple[Choice, Exception | None]:
        cases = (Lengths(new, past, self.source or 0) for new, past in pairs)
        return self.variants.chosen(
            cases, partial(self.step.trace, self.form, self.rows, self.target)
        )

    def _among_all_lengths(self) -> tuple[Choice, Any]:
        """Only the program will know a sequence's length, so it looks its choice up in a table."""
        width, capacity = self.form.width, self.form.capacity
        if self.step.kind == "more":
            pairs, index = (
                [(width, past + 1) for past in range(capacity - width)],
                self.rows.past - 1,
            )
        else:
            pairs, index = [(new + 1, 0) for new in range(width)], self.rows.new - 1
        table, error = self._chosen(pairs)
        if self.variants.obstacle and UNSERVED in table.variant:
            raise DynamicShapeError(
                f"{self.variants.obstacle}, so one program cannot serve every length. Call "
                "generate and the decoder's methods outside jax.jit, jax.vmap and jax.grad."
            )
        # It is the model that does not fit, and not just some lengths.
        if isinstance(error, InputError) or (table.variant == UNSERVED).all():
            raise error or OperatorError(f"the model does not take {width} tokens at once.")
        at = jnp.clip(index, 0, len(pairs) - 1)
        variant = jnp.where(at == index, jnp.asarray(table.variant)[at], UNSERVED)
        return Choice(variant, jnp.asarray(table.words)[at]), table.variant

    def _launch(self, choice: Choice, variants: Any, *burst: Any, meanwhile: Any = None) -> Any:
        program = self._program(choice, variants, *burst, meanwhile=meanwhile)
        weights = self.weights.arguments(program.weights, self.target.placement)
        return program.run(weights, [choice, *self.rows, *burst])

    def _program(
        self, choice: Choice, variants: Any, *burst: Any, meanwhile: Any = None
    ) -> Program:
        used, target = {*variants.ravel().tolist()} - {UNSERVED}, self.target
        arguments = choice, *self.rows, *burst

        def build() -> Program:
            trace = for_batch(self.step, self.form, {x: self.variants.traces[x] for x in used})
            trace = replace(trace, function=bursts.repeated(trace.function)) if burst else trace
            donated = () if target.traced else ("states",)
            program = Program(trace, ("choice", *Row._fields), donated, target.platform)
            if meanwhile and not target.traced and target.placement is None:
                meanwhile(program.function.eval_shape(abstract([*trace.weights]), *arguments))
            if not target.traced:
                program.compile(self.weights, arguments, target.placement)
            return program

        leaves, structure = jax.tree.flatten((choice, burst))
        forms = structure, *((x.shape, x.dtype) for x in leaves)
        return self.runner.programs.get((self.variants, frozenset(used), forms), build)
