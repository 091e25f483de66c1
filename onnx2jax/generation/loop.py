"""`generate`."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from onnx2jax.api.model import Model
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.generation.decoder import Decoding
from onnx2jax.generation.prompts import Prompts, token_ids
from onnx2jax.generation.sampling import INVALID, Sampler
from onnx2jax.support import forks


def generate(
    model: Model,
    input_ids: Any,
    max_new_tokens: int = 32,
    *,
    attention_mask: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    rng_key: Any = None,
    stop_tokens: Any = (),
    pad_token: int | None = None,
    on_token: Callable[[NDArray], object] | None = None,
) -> NDArray:
    """Continue prompts with a decoder-only model. Decoding is greedy unless `rng_key` is given.

    Args:
        model: It takes `input_ids`, `attention_mask`, `past_key_values.*` and perhaps
            `position_ids` and `use_cache_branch`, and gives `logits` and `present.*`.
        input_ids: Token ids of shape (length,) or (batch, length), or a list of prompts of any
            lengths, which the result pads on the left.
        max_new_tokens: The most tokens to add to each prompt.
        attention_mask: 0 where `input_ids` is padding, on either side, and 1 elsewhere.
        temperature: Divides the logits before sampling. The default is 1, and 0 is greedy.
        top_k: Sample from only this many of the likeliest tokens.
        top_p: Then from only the fewest of those whose probabilities add up to this.
        rng_key: A JAX key to sample with.
        stop_tokens: A token, or several, that end a sequence and are kept in it. Generation
            returns early once every sequence has ended.
        pad_token: Pads the result. The default is the first stop token, or else 0.
        on_token: Called after each step with its new tokens, in an array of shape (batch,).

    Returns:
        A NumPy int64 array of the prompts and then their new tokens, in the rank of `input_ids`.

    Raises:
        InputError: An argument is invalid, or the model does not follow the convention.
    """
    forks.check()
    if not isinstance(model, Model):
        raise InputError(f"model must come from onnx2jax.load, but it is a {type(model).__name__}.")
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, but it is {max_new_tokens!r}.")
    if on_token is not None and not callable(on_token):
        raise InputError(f"on_token must be a function, but it is {on_token!r}.")
    stops = token_ids("stop_tokens", () if stop_tokens is None else stop_tokens, (0, 1)).reshape(-1)
    if pad_token is None:
        pad_token = int(stops[0]) if stops.size else 0
    elif not isinstance(pad_token, Integral):
        raise InputError(f"pad_token must be an integer, but it is {pad_token!r}.")
    prompts = Prompts.of(input_ids, attention_mask, pad_token)
    sampler = Sampler(temperature, top_k, top_p, rng_key)

    columns: list[NDArray] = []
    ended = np.zeros(len(prompts.rows), bool)
    for tokens in _steps(model, prompts.rows, int(max_new_tokens), sampler):
        _check_tokens(tokens, ended, prompts.rows, len(columns))
        columns.append(np.where(ended, np.int64(pad_token), tokens))
        if on_token is not None:
            on_token(columns[-1].copy())
        ended |= np.isin(tokens, stops)
        if ended.all():
            break
    result = np.column_stack([np.atleast_2d(prompts.shown), *columns])
    return result[0] if prompts.shown.ndim == 1 else result


def _steps(model: Model, rows: list[NDArray], count: int, sampler: Sampler) -> Iterator[NDArray]:
    if count == 0:
        return
    decoding = Decoding(model, rows, count)
    vocabulary = decoding.logits.shape[-1]
    if (highest := max(row.max() for row in rows)) >= vocabulary:
        raise InputError(
            f"input_ids holds {highest}, but the model has only {vocabulary} tokens. Use the "
            "tokenizer that it was trained with."
        )
    for step in range(count):
        tokens = sampler.choose(decoding.logits, step)
        yield tokens
        if step + 1 < count:
            decoding.append(np.maximum(tokens, 0))


def _check_tokens(tokens: NDArray, ended: NDArray, rows: list[NDArray], step: int) -> None:
    invalid = (tokens == INVALID) & ~ended
    if invalid.any():
        index = invalid.argmax()
        raise InputError(
            f"the logits for prompt {index} are NaN after {len(rows[index]) + step} tokens. If "
            "that is more than the model has positions for, shorten the prompt or lower "
            "max_new_tokens."
        )
