"""`generate`."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from onnx2jax.api.model import Model
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.generation.decoder import Decoder
from onnx2jax.generation.prompts import Prompts, is_traced, token_ids
from onnx2jax.generation.sampling import Sampler
from onnx2jax.generation.task import Task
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
    repetition_penalty: float | None = None,
    logits_processor: Callable[[Any, Any, Any], Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    embed: Any = None,
) -> Any:
    """Continue prompts with a language model. Decoding is greedy unless `rng_key` is given.

    Under `jax.jit` and `jax.vmap` it is one compiled loop, whose result has its full length.

    Args:
        model: It takes `input_ids` and `past_key_values.*`, and gives `logits` and `present.*`.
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
        on_token: Called after each step with its new tokens, in an array of shape (batch,). It
            is refused under a transformation.
        repetition_penalty: Above 1, it makes the tokens that a sequence has less likely.
        logits_processor: A pure function `(logits, tokens, length)` that gives other logits.
            `tokens` is (batch, the result's full width), and `length` of its columns are filled.
        inputs: Values for the model's other inputs, such as `encoder_hidden_states`.
        embed: For a model that takes `inputs_embeds`, as for `Decoder`.

    Returns:
        The prompts and then their new tokens, in the rank of `input_ids`. From a direct call it
        is a NumPy int64 array.

    Raises:
        InputError: An argument is invalid, or the model does not follow the convention.
    """
    forks.check()
    decoder = Decoder(model, embed=embed)
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, but it is {max_new_tokens!r}.")
    for name, function in {"on_token": on_token, "logits_processor": logits_processor}.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, but it is {function!r}.")
    stops = token_ids("stop_tokens", () if stop_tokens is None else stop_tokens, (0, 1)).reshape(-1)
    if pad_token is None:
        pad_token = stops[0] if stops.size else 0
    elif not (isinstance(pad_token, Integral) or is_traced(pad_token)):
        raise InputError(f"pad_token must be an integer, but it is {pad_token!r}.")
    stops = stops.astype(np.int32)
    prompts = Prompts.of(input_ids, attention_mask, pad_token)
    sampler = Sampler.of(repetition_penalty, temperature, top_k, top_p, rng_key)
    task = Task(
        decoder, prompts, inputs, int(max_new_tokens), sampler, logits_processor, stops, pad_token
    )
    if not task.is_transformed():
        result = task.directly(on_token)
    elif on_token is None:
        result = task.traced()
    else:
        raise InputError(
            "on_token cannot be called from within jax.jit or jax.vmap. Leave it out, or call "
            "generate directly."
        )
    return result[0] if prompts.is_flat else result
