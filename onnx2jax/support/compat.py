"""What differs between the supported versions of JAX."""

from typing import Any

import jax
import jax.extend.core
from jax.extend.backend import get_backend

_ERRORS: Any = (
    jax.errors if hasattr(jax.errors, "InconclusiveDimensionOperation") else jax.extend.core
)
InconclusiveDimensionOperation: type[Exception] = _ERRORS.InconclusiveDimensionOperation


def embeds_closed_over_arrays() -> bool:
    """Whether `jax.jit` copies the arrays that a function closes over into its program."""
    return not getattr(jax.config, "jax_use_simplified_jaxpr_constants", True)


def backend_was_requested() -> bool:
    """Whether any code has made JAX start a backend. JAX has no call that asks without starting."""
    cache_info = getattr(get_backend, "cache_info", None)
    return bool(cache_info and cache_info().misses)
