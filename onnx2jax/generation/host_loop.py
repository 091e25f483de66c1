"""The loop of a direct call of `generate`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.generation.bursts import Burst
from onnx2jax.generation.cache import Cache
from onnx2jax.generation.decoder import stepping
from onnx2jax.generation.sampling import INVALID
from onnx2jax.generation.sequences import capacity_for
from onnx2jax.generation.task import Task
from onnx2jax.runtime.target import with_these_settings
from onnx2jax.support.background import Threads

# A direct call makes room for this many new tokens at first, and for more when they come.
_EXPECTED = 256


def on_host(task: Task, on_token: Callable[[NDArray], object] | None) -> NDArray:
    prompts, columns = task.prompts, list[NDArray]()
    ended = np.zeros(len(prompts.shown), bool)
    with Threads() as pool:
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
    task: Task, columns: list[NDArray], ended: NDArray, pool: Threads, *, in_bursts: bool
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
