"""Choosing the next token from logits."""

from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError

#: Chosen for a sequence whose logits are not numbers.
INVALID = -1


@dataclass(frozen=True)
class Sampler:
    temperature: Any
    top_k: Any
    top_p: Any
    key: Any

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        is_valid = isinstance(temperature, Real) and float(temperature) >= 0
        if temperature is not None and not is_valid:
            raise InputError(f"temperature must be 0 or more, but it is {temperature!r}.")
        if top_k is not None and not (isinstance(top_k, Integral) and int(top_k) > 0):
            raise InputError(f"top_k must be a positive integer, but it is {top_k!r}.")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, but it is {top_p!r}.")
        if self._is_greedy:
            return
        if self.key is None:
            raise InputError("sampling needs a key. Pass rng_key=jax.random.key(seed).")
        try:
            jax.random.fold_in(self.key, 0)
        except (TypeError, ValueError) as error:
            raise InputError(f"rng_key must be one key from jax.random.key: {error}") from error

    def choose(self, logits: jax.Array, step: int) -> NDArray:
        """A token for each sequence, from logits of shape (batch, 1, vocabulary)."""
        if self._is_greedy:
            return np.asarray(_greedy(logits))
        temperature = np.float32(self.temperature or 1)
        top_p = None if self.top_p in (None, 1) else np.float32(self.top_p)
        return np.asarray(_sampled(logits, self.key, step, temperature, self.top_k, top_p))

    @property
    def _is_greedy(self) -> bool:
        options = (self.temperature, self.top_k, self.top_p, self.key)
        return bool(self.temperature == 0) or all(option is None for option in options)


@jax.jit
def _greedy(logits: jax.Array) -> jax.Array:
    return _checked(logits[:, 0].argmax(-1), logits)


@partial(jax.jit, static_argnames="top_k")
def _sampled(
    logits: jax.Array, key: Any, step: Any, temperature: Any, top_k: int | None, top_p: Any
) -> jax.Array:
    scores = logits[:, 0].astype(jnp.float32)
    scores = (scores - scores.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30)
    if top_k is not None:
        scores, tokens = lax.top_k(scores, min(top_k, scores.shape[-1]))
    if top_p is not None:
        scores = jnp.where(_nucleus(jax.nn.softmax(scores), top_p), scores, -jnp.inf)
    chosen = jax.random.categorical(jax.random.fold_in(key, step), scores)
    if top_k is not None:
        chosen = jnp.take_along_axis(tokens, chosen[:, None], -1)[:, 0]
    return _checked(chosen, logits)


def _nucleus(probabilities: jax.Array, mass: Any) -> jax.Array:
    """Marks the fewest tokens, and any that tie with them, whose probabilities reach `mass`.

    Sorting a vocabulary can take as long as a step of the model. Positive floats are ordered as
    their bits are, so this finds the highest threshold bit by bit instead.
    """
    ranks = lax.bitcast_convert_type(probabilities, jnp.int32)

    def with_bit(index: Any, threshold: jax.Array) -> jax.Array:
        higher = threshold | jnp.int32(1 << 29) >> jnp.int32(index)
        kept = jnp.where(ranks >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(kept >= mass, higher, threshold)

    lowest: jax.Array = lax.fori_loop(0, 30, with_bit, jnp.zeros_like(ranks[:, :1]))
    return ranks >= lowest


def _checked(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(logits).any((1, 2)), INVALID, tokens)
