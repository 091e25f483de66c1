"""The loop of `generate` under a transformation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.sharding import Sharding

from onnx2jax.generation.cache import Cache
from onnx2jax.generation.decoder import Decoder, stepping
from onnx2jax.generation.meshes import on_any_mesh
from onnx2jax.generation.prompts import is_traced
from onnx2jax.generation.sampling import INVALID
from onnx2jax.generation.task import Task
from onnx2jax.ir import Weight
from onnx2jax.kernels.vmapping import largest
from onnx2jax.runtime.weight_cache import WeightSource


class _State(NamedTuple):
    step: Any
    tokens: jax.Array
    #: The latest token of each sequence, as the model gets it.
    ids: jax.Array
    seen: Any
    ended: jax.Array
    cache: Cache


def compiled(task: Task) -> Any:
    def with_arrays(decoder: Decoder, shown: Any, mask: Any, *others: Any) -> jax.Array:
        changes = dict(zip(("inputs", "sampler", "stops", "pad"), others, strict=True))
        prompts = replace(task.prompts, shown=shown, mask=mask)
        return _as_one_loop(replace(task, decoder=decoder, prompts=prompts, **changes))

    return on_any_mesh(with_arrays, task.decoder, *task.arguments)


def _as_one_loop(task: Task) -> jax.Array:
    prompts, start = task.prompts, task.prompts.shown.shape[1]
    task = replace(
        task, inputs=lax.stop_gradient(task.inputs) if is_traced(task.inputs) else task.inputs
    )
    tokens: jax.Array = task.blank(jnp)
    if task.count == 0:
        return tokens

    def after(logits: jax.Array, state: _State) -> _State:
        logits = lax.stop_gradient(logits)
        chosen, ids, seen = task.chosen(logits, state.tokens, state.seen, state.step)
        has_failed = (state.ids[:, 0] == INVALID) | ((chosen == INVALID) & ~state.ended)
        column = jnp.where(has_failed, INVALID, jnp.where(state.ended, task.pad, chosen))
        tokens = state.tokens.at[:, start + state.step].set(column.astype(state.tokens.dtype))
        ids = jnp.where(has_failed[:, None], INVALID, ids)
        ended = state.ended | jnp.isin(chosen, task.stops)
        return _State(state.step + 1, tokens, ids, seen, ended, state.cache)

    def advanced(state: _State) -> _State:
        logits, cache = sequences.extended(state.cache, jnp.maximum(state.ids, 0))
        return after(logits, state._replace(cache=lax.stop_gradient(cache)))

    with stepping(task.decoder, (), traced=True) as sequences:
        sequences = replace(sequences, weights=_Hoisted(sequences.weights))
        logits, cache = sequences.started(prompts, task.inputs, start + max(task.count - 1, 1))
        sequences.check_vocabulary(prompts.ids, logits.shape[1])
        ids, seen = jnp.zeros((len(tokens), 1), np.int32), task.seen(logits.shape[1])
        state = _State(jnp.int32(0), tokens, ids, seen, ids[:, 0] != 0, lax.stop_gradient(cache))
        state = after(logits, state)
        if task.count > 1:
            sequences.extended(state.cache, ids)  # it only packs the weights, ahead of the loop
            state = lax.while_loop(
                lambda state: (state.step < task.count) & largest(~state.ended), advanced, state
            )
    checkify.debug_check(
        jnp.all(state.ids != INVALID),
        "the logits are NaN. A token id or an option of sampling may be out of range, or the "
        "sequences may be longer than the model has positions for.",
    )
    return state.tokens


class _Hoisted(WeightSource):
    """It remembers what it has packed, so that a loop does not pack it in every turn."""

    traced = True

    def __init__(self, source: WeightSource) -> None:
        self._source, self.apart = source, source.apart
        self._packed: dict[Weight, jax.Array] = {}

    def arrays(self, weights: Sequence[Weight], placement: Sharding | None) -> list[jax.Array]:
        missing = [weight for weight in weights if weight not in self._packed]
        arrays = self._source.arrays(missing, placement) if missing else []
        for weight, x in zip(missing, arrays, strict=True):
            self._packed[weight] = lax.stop_gradient(x) if is_traced(x) else x
        return [self._packed[weight] for weight in weights]
