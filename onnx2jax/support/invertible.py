"""A recipe for a packed weight that can be undone, so that nobody need keep the original."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Invertible:
    """Both are pure JAX functions at module level, with the same options."""

    pack: Callable[..., jax.Array]
    #: Takes the packed weight, and then the shape and dtype of each operand. It gives the operands.
    unpack: Callable[..., Sequence[jax.Array]]

    def __call__(self, *operands: Any, **options: Any) -> jax.Array:
        return self.pack(*operands, **options)
