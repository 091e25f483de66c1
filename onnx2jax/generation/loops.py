"""The loop of `generate`: on the host for a direct call, and compiled under a transformation."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.sharding import Sharding

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.generation.bursts import Burst
from onnx2jax.generation.cache import Cache
from onnx2jax.generation.decoder import Decoder, stepping
from onnx2jax.generation.meshes import on_any_mesh
from onnx2jax.generation.prompts import Prompts, arrays_for, is_traced
from onnx2jax.generation.sampling import INVALID, Chosen, Sampler, marked
from onnx2jax.generation.sequences import capacity_for
from onnx2jax.ir import Weight
from onnx2jax.kernels.vmapping import largest
from onnx2jax.runtime.shortcuts import is_tracing
from onnx2jax.runtime.target import with_these_settings
from onnx2jax.runtime.weight_cache import WeightSource

# A direct call makes room for this many new tokens at first, and for more when they come.
_EXPECTED = 256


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
        """Which tokens the prompts have, if a penalty needs to know."""
        if self.sampler.penalty is None:
            return None
        ids, xp = self.prompts.ids, arrays_for(self.prompts.ids)
        ids = xp.where(np.arange(ids.shape[1]) < self.prompts.lengths[:, None], ids, ids[:, :1])
        if is_traced(ids):
            return marked(jnp.zeros((len(ids), vocabulary), bool), ids)
        return np.array([np.bincount(row, minlength=vocabulary) > 0 for row in ids])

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


def on_host(task: Task, on_token: Callable[[NDArray], object] | None) -> NDArray:
    prompts, columns = task.prompts, list[NDArray]()
    ended = np.zeros(len(prompts.shown), bool)
    with ThreadPoolExecutor(1) as pool:
        steps = _steps(task, columns, ended, pool, in_bursts=not (on_token or task.processor))
        for chosen in itertools.islice(steps, task.count):
            if (invalid := (chosen == INVALID) & ~ended).any():
                raise _nan_error(invalid.argmax(), prompts.lengths + len(columns))
            columns.append(np.where(ended, np.int64(task.pad), chosen))
            if on_token is not None:
                on_token(columns[-1].copy())
            ended |= (chosen[:, None] == task.stops).any(1)
            if ended.all():
                break
    return np.column_stack([prompts.shown, *columns])


def _nan_error(index: Any, lengths: NDArray) -> InputError:
    return InputError(
        f"the logits for prompt {index} are NaN after {lengths[index]} tokens, or they allow no "
        "token. If that is more than the model has positions for, shorten the prompt or lower "
        "max_new_tokens."
    )


def _steps(
    task: Task, columns: list[NDArray], ended: NDArray, pool: Executor, *, in_bursts: bool
) -> Iterator[NDArray]:
    """Each step's tokens. The caller brings the result's `columns` and `ended` up to date."""
    prompts = task.prompts

    def burst(done: int, seen: Any) -> Burst:
        return Burst(task.sampler, task.stops, np.int32(done), task.count - done, seen, ended)

    def compile_ahead(vocabulary: int, cache: Cache) -> None:
        """The first burst, beside the prompt's program. If it fails, so will the real one."""
        ids, first = np.zeros((len(ended), 1), np.int32), burst(1, task.seen(vocabulary))
        pool.submit(
            with_these_settings(partial(sequences.after_burst, only_compiles=True)),
            cache,
            ids,
            first,
        )

    with stepping(task.decoder, task.arguments) as sequences:
        capacity = capacity_for(int(prompts.lengths.max()) + min(task.count - 1, _EXPECTED))
        following = compile_ahead if in_bursts and task.count > 1 else None
        logits, cache = sequences.started(prompts, task.inputs, capacity, following)
    sequences.check_vocabulary(prompts.ids, logits.shape[1])
    tokens, seen = task.processor and task.blank(np), task.seen(logits.shape[1])
    while True:
        chosen, ids, seen = task.chosen(logits, tokens, seen, len(columns))
        yield np.asarray(chosen)
        if tokens is not None:
            tokens[:, prompts.shown.shape[1] + len(columns) - 1] = columns[-1]
        while True:
            # One that has ended must not outgrow the model's positions.
            cache = replace(cache, lengths=np.minimum(cache.lengths, cache.lengths[~ended].max()))
            wanted = burst(len(columns), seen)
            with sequences.target.set_up():
                if not (after := in_bursts and sequences.after_burst(cache, ids, wanted)):
                    logits, cache = sequences.extended(cache, ids)
                    break
            taken, cache = after
            ids, seen = taken.ids, taken.seen
            yield from np.asarray(taken.tokens)[: int(taken.count)]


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
