"""What differs between the supported versions of JAX."""

from typing import Any

import jax
import jax.extend.core
from jax.extend.backend import get_backend

_ERRORS: Any = (
    jax.errors if hasattr(jax.errors, "InconclusiveDimensionOperation") else jax.extend.core
)
InconclusiveDimensionOperation: type[Exception] = _ERRORS.InconclusiveDimensionOperation


def erf(x: jax.Array) -> jax.Array:
    """Before 0.10.2, XLA's may stop short of 1, so that GELU of a large negative is not 0."""
    y = jax.lax.erf(x)
    if jax.__version_info__ >= (0, 10, 2) or x.dtype.itemsize > 4:
        return y
    return jax.numpy.where(abs(x) < 4, y, jax.numpy.sign(x))


def embeds_closed_over_arrays() -> bool:
    """Whether `jax.jit` copies the arrays that a function closes over into its program."""
    return not getattr(jax.config, "jax_use_simplified_jaxpr_constants", True)


def backend_was_requested() -> bool:
    """Whether any code has made JAX start a backend. JAX has no call that asks without starting."""
    cache_info = getattr(get_backend, "cache_info", None)
    return bool(cache_info and cache_info().misses)
