"""Loops, branches and primitives under `vmap` and inside `shard_map`.

In the latter, an array's type says over which of the mesh's axes it may differ, and such types must
agree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax

State = TypeVar("State")


def scan(
    step: Callable[..., tuple[State, Any]], state: State, xs: Any, **options: Any
) -> tuple[State, Any]:
    def one_step(state: State) -> State:
        return step(state, jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), xs))[0]

    return lax.scan(step, settled(one_step, state), xs, **options)


def cond(
    flag: jax.Array, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any
) -> Any:
    """Each result is typed as differing between shards wherever either branch's does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lax.cond(flag, then, otherwise, *operands)

    def alike(branch: Callable[..., Any], other: Callable[..., Any], *operands: Any) -> Any:
        return _varying_like(branch(*operands), jax.make_jaxpr(other)(*operands).out_avals)

    return lax.cond(
        flag, partial(alike, then, otherwise), partial(alike, otherwise, then), *operands
    )


def settled(step: Callable[[State], State], state: State) -> State:
    """The first state, typed as differing between shards wherever later ones will.

    A loop's state must keep one type, and a state of zeros starts out the same on every shard.
    """
    while jax.sharding.get_abstract_mesh().manual_axes:
        following = _varying_like(state, jax.make_jaxpr(step)(state).out_avals)
        if following is state:
            break
        state = following
    return state


def _varying(aval: Any) -> frozenset[str]:
    return frozenset(aval.manual_axis_type.varying)


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Each typed as differing wherever any of them does, as a primitive's operands must be."""
    own = [_varying(jax.typeof(x)) for x in arrays]
    union = frozenset[str]().union(*own)
    pairs = zip(arrays, own, strict=True)
    return [
        x if axes == union else lax.pcast(x, (*union - axes,), to="varying") for x, axes in pairs
    ]


def _varying_like(values: State, types: Sequence[Any]) -> State:
    """Typed as differing between shards wherever these types do. The same object if they are."""
    leaves, structure = jax.tree.flatten(values)
    pairs = zip(leaves, types, strict=False)
    gained = [_varying(new) - _varying(jax.typeof(old)) for old, new in pairs]
    if len(types) != len(leaves) or not any(gained):
        return values
    cast = (lax.pcast(x, (*axes,), to="varying") for x, axes in zip(leaves, gained, strict=True))
    result: State = jax.tree.unflatten(structure, cast)
    return result


@jax.custom_batching.custom_vmap
def _largest(x: jax.Array) -> jax.Array:
    return x.max()


@_largest.def_vmap
def _across_items(size: int, batched: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return largest(x), False


def largest(x: jax.Array) -> jax.Array:
    """The largest of some integers or flags, among those of all items of a `vmap`.

    If a condition differs between them, JAX selects between whole states at every turn, and copies
    the weights for each item.
    """
    y: jax.Array = _largest(x)
    return y
