"""What one call of `generate` asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.errors import InputError
from onnx2jax.generation.decoder import Decoder, stepping
from onnx2jax.generation.prompts import Prompts, arrays_for, is_traced
from onnx2jax.generation.sampling import Chosen, Sampler, marked
from onnx2jax.runtime.target import is_tracing


@dataclass(frozen=True)
class Task:
    decoder: Decoder
    prompts: Prompts
    inputs: Any
    count: int
    sampler: Sampler
    processor: Callable[[Any, Any, Any], Any] | None
    stops: Any
    pad: Any

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (
            self.prompts.shown,
            self.prompts.mask,
            self.inputs,
            self.sampler,
            self.stops,
            self.pad,
        )

    def blank(self, xp: Any) -> Any:
        """The result, with padding where the new tokens will be."""
        return xp.pad(self.prompts.shown, [(0, 0), (0, self.count)], constant_values=self.pad)

    def seen(self, vocabulary: int) -> Any:
        """Which tokens the prompts have, if a penalty needs to know. A placeholder is none."""
        if self.sampler.penalty is None:
            return None
        ids, xp = self.prompts.ids, arrays_for(self.prompts.ids)
        ids = xp.where(np.arange(ids.shape[1]) < self.prompts.lengths[:, None], ids, ids[:, :1])
        if is_traced(ids):
            return marked(jnp.zeros((len(ids), vocabulary), bool), ids)
        return np.array([np.isin(np.arange(vocabulary), row) for row in ids])

    def chosen(self, logits: jax.Array, tokens: Any, seen: Any, step: Any) -> Chosen:
        logits = self.sampler.penalized(logits, seen)
        if self.processor is not None:
            shape, length = logits.shape, self.prompts.shown.shape[1] + step
            logits = self.processor(logits, jnp.array(tokens), length)
            if np.shape(logits) != shape:
                raise InputError(
                    f"logits_processor must give logits of the shape that it gets, {shape}, but "
                    f"it gives {np.shape(logits)}."
                )
        chosen: Chosen = self.sampler.chosen(logits, step, seen)
        return chosen


def is_transformed(task: Task) -> bool:
    if not is_tracing():
        return False
    # Under jit every operation is traced. Under vmap, a function may close over a tracer.
    if is_traced((task.arguments, lax.neg(0))) or task.processor is not None:
        return True
    with stepping(task.decoder, ()) as sequences:
        return bool(sequences.target.traced)
