"""What a decoder remembers of a batch of sequences."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.generation.interface import Interface
from onnx2jax.kernels.concat_split import resized

#: The length of a sequence for which a step has failed.
SPOILED = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A pytree whose leaves all have the batch as their first axis."""

    #: How many tokens each sequence has.
    lengths: Any
    #: By the model's input: what each token changes, and what stays as the prompt left it.
    states: dict[str, Any]
    context: dict[str, Any]
    #: The most tokens that there is room for.
    capacity: int = field(metadata={"static": True})
    #: The true length of the encoder's input, if the context is padded along it.
    source: int | None = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Cache(lengths={self.lengths}, capacity={self.capacity})"


def with_capacity(cache: Cache, capacity: int, interface: Interface) -> Cache:
    """A copy, which a step may overwrite."""
    growing = (slot for slot in interface.slots.values() if slot.kind == "growing")
    capacities = tuple((slot.past.name, slot.axis, slot.rows(capacity)) for slot in growing)
    return replace(
        cache, states=_copied(cache.states, cache.lengths, capacities), capacity=capacity
    )


@partial(jax.jit, static_argnames="capacities")
def _copied(
    states: Mapping[str, jax.Array], lengths: Any, capacities: tuple[tuple[str, int, int], ...]
) -> dict[str, jax.Array]:
    copies = {name: x.copy() for name, x in states.items()}
    for name, axis, rows in capacities:
        # A prompt's padding may hold NaN, which a gradient would pick up.
        x = states[name]
        places = jax.lax.broadcasted_iota(np.int32, x.shape, axis)
        x = jnp.where(places < lengths.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.zeros((), x.dtype))
        copies[name] = resized(x, rows, axis)
    return copies
