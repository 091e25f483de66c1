"""The key that a call gives to a model's random nodes."""

import secrets
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError, warn


def key_data(rng_key: Any, *, traced: bool) -> Any:
    """Two raw keys: one for nodes without a `seed` attribute, and one for those with."""
    if rng_key is None:
        if traced or isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):  # or any jit is active
            warn(
                "the model draws random numbers, and a jitted function will repeat the same ones "
                "in every call. Pass rng_key=jax.random.key(...) as one of its arguments."
            )
        return np.array([[secrets.randbits(32), secrets.randbits(32)], [0, 0]], np.uint32)
    try:
        with nullcontext() if traced else jax.core.eval_context():
            return jnp.stack([jax.random.bits(rng_key, (2,), np.uint32)] * 2)
    except (TypeError, ValueError) as error:
        raise InputError(f"rng_key must be one key from jax.random.key: {error}") from error
