"""Choosing the next token from logits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.errors import InputError
from onnx2jax.generation.prompts import is_traced

#: Chosen for a sequence whose logits are not numbers, or allow no token.
INVALID = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """What is None is not applied. Without a key it is greedy."""

    penalty: Any
    temperature: Any
    top_p: Any
    key: Any
    top_k: int | None = field(metadata={"static": True})

    @staticmethod
    def of(penalty: Any, temperature: Any, top_k: Any, top_p: Any, key: Any) -> "Sampler":
        penalty = _number(
            "repetition_penalty", penalty, lambda x: (x > 0) & (x < np.inf), "above 0"
        )
        temperature = _number("temperature", temperature, lambda x: x >= 0, "0 or more")
        top_p = _number("top_p", top_p, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
        if top_k is not None and not (isinstance(top_k, Integral) and int(top_k) > 0):
            raise InputError(f"top_k must be a positive integer, but it is {top_k!r}.")
        penalty = None if _is(penalty, 1) else penalty
        if _is(temperature, 0) or all(x is None for x in (temperature, top_k, top_p, key)):
            return Sampler(penalty, None, None, None, None)
        if key is None:
            raise InputError("sampling needs a key. Pass rng_key=jax.random.key(seed).")
        try:
            jax.random.fold_in(key, 0)
        except (TypeError, ValueError) as error:
            raise InputError(f"rng_key must be one key from jax.random.key: {error}") from error
        temperature = np.float32(1) if temperature is None else temperature
        top_p = None if _is(top_p, 1) else top_p
        return Sampler(penalty, temperature, top_p, key, None if top_k is None else int(top_k))

    @jax.jit
    def penalized(self, logits: jax.Array, seen: jax.Array) -> jax.Array:
        """`seen` marks the tokens that each sequence has."""
        lowered = jnp.where(logits < 0, logits * self.penalty, logits / self.penalty)
        return jnp.where(seen, lowered, logits)

    def chosen(self, logits: jax.Array, step: Any) -> jax.Array:
        """A token for each sequence, from logits of shape (batch, vocabulary)."""
        tokens = _largest(logits)
        if self.key is not None:
            tokens = jnp.where(self.temperature == 0, tokens, self._sampled(logits, step))
        is_valid = ~jnp.isnan(logits).any(-1) & (logits.max(-1) > -np.inf)
        return jnp.where(is_valid, tokens, INVALID)

    def _sampled(self, logits: jax.Array, step: Any) -> jax.Array:
        scores = logits.astype(jnp.float32)
        peak = scores.max(-1, keepdims=True)
        scores = jnp.where(scores == peak, 0, scores - peak) / jnp.maximum(self.temperature, 1e-30)
        if self.top_k is not None:
            scores, tokens = lax.top_k(scores, min(self.top_k, scores.shape[-1]))
        if self.top_p is not None:
            scores = jnp.where(_nucleus(jax.nn.softmax(scores), self.top_p), scores, -jnp.inf)
        chosen = jax.random.categorical(jax.random.fold_in(self.key, step), scores)
        if self.top_k is not None:
            chosen = jnp.take_along_axis(tokens, chosen[:, None], -1)[:, 0]
        is_defined = ~jnp.isnan(self.temperature + (0 if self.top_p is None else self.top_p))
        return jnp.where(is_defined, chosen.astype(np.int32), INVALID)


def marked(seen: Any, ids: Any) -> jax.Array:
    return jnp.asarray(seen).at[np.arange(len(ids))[:, None], ids].set(True)


def _number(name: str, value: Any, is_valid: Callable[[Any], Any], wanted: str) -> Any:
    """As float32. A traced one that is not valid becomes NaN."""
    if value is None:
        return None
    if is_traced(value) and np.ndim(value) == 0:
        return jnp.where(is_valid(value), value.astype(np.float32), np.nan)
    is_array = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0
    if not (isinstance(value, Real) or is_array) or not is_valid(float(value)):
        raise InputError(f"{name} must be {wanted}, but it is {value!r}.")
    return np.float32(value)


def _is(value: Any, number: int) -> bool:
    return not is_traced(value) and bool(value == number)


def _largest(logits: jax.Array) -> jax.Array:
    """As `argmax`, which XLA does not vectorise."""
    places = lax.broadcasted_iota(np.int32, logits.shape, 1)
    return jnp.where(logits == logits.max(-1, keepdims=True), places, logits.shape[1]).min(-1)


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
