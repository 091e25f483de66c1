"""`lax.scan`, made to work inside `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from onnx2jax.kernels.shards import varying

State = TypeVar("State")


def scan(
    step: Callable[..., tuple[State, Any]], state: State, xs: Any, **options: Any
) -> tuple[State, Any]:
    def one_step(state: State) -> State:
        return step(state, jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), xs))[0]

    return lax.scan(step, settled(one_step, state), xs, **options)


def settled(step: Callable[[State], State], state: State) -> State:
    """The first state, typed as differing between shards wherever later ones will.

    A loop's state must keep one type, and a state of zeros starts out the same on every shard.
    """
    while jax.sharding.get_abstract_mesh().manual_axes:
        leaves, structure = jax.tree.flatten(state)
        later = jax.make_jaxpr(step)(state).out_avals
        gained = [
            varying(new) - varying(jax.typeof(old)) for old, new in zip(leaves, later, strict=False)
        ]
        if len(later) != len(leaves) or not any(gained):
            break
        pairs = zip(leaves, gained, strict=True)
        state = jax.tree.unflatten(
            structure, [lax.pcast(x, tuple(axes), to="varying") for x, axes in pairs]
        )
    return state
