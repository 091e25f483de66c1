"""Starting, continuing and scoring sequences, directly or under a transformation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.errors import InputError
from onnx2jax.generation import given
from onnx2jax.generation.bursts import LONGEST, Burst, Taken
from onnx2jax.generation.cache import SPOILED, Cache, with_capacity
from onnx2jax.generation.engine import Engine
from onnx2jax.generation.interface import BRANCH, EMBEDDINGS, IDS
from onnx2jax.generation.jobs import Job
from onnx2jax.generation.prompts import Prompts, arrays_for, is_traced
from onnx2jax.generation.steps import Form, Kind, Result, Row
from onnx2jax.runtime.buckets.bucketing import coarse
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource

# A direct call pads a prompt to at least this, so that few programs serve all.
_LEAST_WIDTH, _LEAST_CAPACITY = 16, 64


@dataclass(frozen=True)
class Sequences:
    """In a direct call, a cache's lengths are in NumPy, and the next step uses the cache up."""

    engine: Engine
    weights: WeightSource
    embed: Any
    target: Target

    def started(
        self,
        prompts: Prompts,
        inputs: Any,
        capacity: int,
        meanwhile: Callable[[int, Cache], object] | None = None,
    ) -> tuple[jax.Array, Cache]:
        """Before it compiles, it gives `meanwhile` the vocabulary's size and a cache of zeros."""
        job, slots = self._first("prompt", prompts, inputs), self.engine.interface.slots

        def cache_of(result: Result, lengths: Any) -> Cache:
            cross = {name: x for name, x in result.slots.items() if slots[name].kind == "cross"}
            states = {name: x for name, x in result.slots.items() if name not in cross}
            return Cache(lengths, states, job.rows.context | cross, capacity, job.source)

        def announce(shapes: Result) -> None:
            assert meanwhile is not None
            cache = cache_of(shapes, prompts.lengths)
            cache = jax.eval_shape(partial(self.copied, capacity=capacity), cache)
            zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), cache)
            meanwhile(shapes.values.shape[1], replace(zeros, lengths=prompts.lengths))

        result = job.run(meanwhile and announce)
        lengths = prompts.lengths
        if self.target.traced:
            lengths = jnp.where(result.sound & (lengths <= capacity), lengths, SPOILED)
        return result.values, self.copied(cache_of(result, lengths), capacity)

    def scored(self, prompts: Prompts, inputs: Any) -> Any:
        scores, _, _, vocabulary = self._first("scores", prompts, inputs).run()
        self.check_vocabulary(prompts.ids, vocabulary.shape[1])
        xp = arrays_for(scores)
        scores = xp.asarray(scores)[:, : prompts.shown.shape[1] - 1]
        if EMBEDDINGS not in (inputs or ()):  # only then may an id be a placeholder
            is_token = prompts.ids[:, 1 : 1 + scores.shape[1]] < vocabulary.shape[1]
            scores = arrays_for((scores, is_token)).where(is_token, scores, np.nan)
        missing = prompts.shown.shape[1] - 1 - scores.shape[1]
        return prompts.in_their_places(xp.pad(scores, [(0, 0), (0, missing)]))

    def extended(self, cache: Cache, ids: Any) -> tuple[jax.Array, Cache]:
        """`ids` is (batch, count)."""
        count = ids.shape[1]
        # After the prompt, a merged decoder may have no causal mask.
        if count > 1 and BRANCH in self.engine.interface.inputs:
            return self._one_by_one(cache, ids)
        if not self.target.traced:
            cache = self._with_room(cache, count)
        elif count >= cache.capacity:  # it cannot fit, whatever the lengths are
            logits, _ = self.extended(self.copied(cache, max(cache.capacity, 2)), ids[:, :1])
            return logits * np.nan, replace(cache, lengths=jnp.full_like(cache.lengths, SPOILED))
        result = self._more(cache, ids).run()
        lengths = cache.lengths + count
        if self.target.traced:
            lengths = jnp.where(result.sound, lengths, SPOILED)
        return result.values, replace(cache, lengths=lengths, states=result.slots)

    def after_burst(
        self, cache: Cache, ids: Any, burst: Burst, *, only_compiles: bool = False
    ) -> tuple[Taken, Cache] | None:
        """In a direct call. None if the model must take its steps one at a time."""
        if EMBEDDINGS in self.engine.interface.inputs or not self.target.is_one_device:
            return None
        cache = self._with_room(cache, 1)
        count = min(burst.count, LONGEST, cache.capacity - cache.lengths.max())
        taken = self._more(cache, ids).burst(
            burst._replace(count=count), only_compiles=only_compiles
        )
        if taken is None:
            return None
        return taken, replace(cache, lengths=cache.lengths + int(taken.count), states=taken.states)

    def check_vocabulary(self, ids: Any, size: int) -> None:
        """A model that takes embeddings may have placeholders beyond its vocabulary."""
        if not (is_traced(ids) or EMBEDDINGS in self.engine.interface.inputs or ids.max() < size):
            raise InputError(
                f"input_ids holds {ids.max()}, but the model has only {size} tokens. Use the "
                "tokenizer that it was trained with."
            )

    def copied(self, cache: Cache, capacity: int) -> Cache:
        return with_capacity(cache, capacity, self.engine.interface)

    def _with_room(self, cache: Cache, count: int) -> Cache:
        capacity = capacity_after(cache, count)
        return cache if capacity == cache.capacity else self.copied(cache, capacity)

    def _more(self, cache: Cache, ids: Any) -> Job:
        batch, count = ids.shape
        is_ragged = count > 1 and not self.target.traced
        width = _width_for(count) if is_ragged else count
        tokens = self._embedded({IDS: _fitted(arrays_for(ids).asarray(ids, np.int32), width)})
        rows = Row(
            tokens, np.full(batch, count, np.int32), cache.lengths, cache.states, cache.context
        )
        form = Form(width, cache.capacity, is_ragged, bool(cache.source))
        return self.engine.job("more", form, rows, cache.source, self.weights, self.target)

    def _one_by_one(self, cache: Cache, ids: Any) -> tuple[jax.Array, Cache]:
        def step(cache: Cache, column: Any) -> tuple[Cache, None]:
            return self.extended(cache, column[:, None])[1], None

        if self.target.traced:
            cache = lax.scan(step, cache, ids[:, :-1].T)[0]
        else:
            for column in ids[:, :-1].T:
                cache = step(cache, column)[0]
        return self.extended(cache, ids[:, -1:])

    def _first(self, kind: Kind, prompts: Prompts, inputs: Any) -> Job:
        interface, lengths = self.engine.interface, prompts.lengths
        context = given.for_each_row(interface, given.checked(interface, inputs), len(lengths))
        tokens = {IDS: prompts.ids}
        if EMBEDDINGS in context:
            if (shape := context[EMBEDDINGS].shape)[:2] != prompts.shown.shape:
                raise InputError(
                    f"{EMBEDDINGS!r} must have a row for each of input_ids, {prompts.shown.shape}, "
                    f"but it has the shape {shape}."
                )
            tokens[EMBEDDINGS] = prompts.to_the_left(context.pop(EMBEDDINGS))
        source, width = None, prompts.shown.shape[1]
        if not self.target.traced:
            context, source = given.with_padded_source(context)
            context, width = jax.device_put(context), _width_for(int(lengths.max()))
        tokens = self._embedded({name: _fitted(x, width) for name, x in tokens.items()})
        is_ragged = prompts.mask is not None or not self.target.traced
        form = Form(width, width, is_ragged, bool(source))
        rows = Row(tokens, lengths, np.zeros(len(lengths), np.int32), {}, context)
        return self.engine.job(kind, form, rows, source, self.weights, self.target)

    def _embedded(self, tokens: dict[str, Any]) -> dict[str, Any]:
        interface = self.engine.interface
        if EMBEDDINGS in tokens or EMBEDDINGS not in interface.inputs:
            return tokens
        return tokens | {EMBEDDINGS: given.embedded(self.embed, tokens[IDS], interface)}


def capacity_for(length: int) -> int:
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


def capacity_after(cache: Cache, count: int) -> int:
    """What a direct call needs for so many more tokens."""
    needed = int(cache.lengths.max()) + count
    return cache.capacity if needed <= cache.capacity else capacity_for(needed)


def _width_for(length: int) -> int:
    return max(_LEAST_WIDTH, coarse(length))


def _fitted(x: Any, width: int) -> Any:
    if x.shape[1] == width:
        return x
    x = arrays_for(x).asarray(x)[:, :width]
    return arrays_for(x).pad(x, [(0, 0), (0, width - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])
