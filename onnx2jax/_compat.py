"""What differs between the supported versions of JAX."""

import jax


def embeds_closed_over_arrays() -> bool:
    """Whether `jax.jit` copies the arrays that a function closes over into its program."""
    return not getattr(jax.config, "jax_use_simplified_jaxpr_constants", True)
