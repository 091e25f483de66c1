"""Joining many small arrays, splitting one into many, and bringing an axis to a size.

XLA's CPU backend fuses nothing into a concatenation of more than eight arrays. It compiles a kernel
for each of them instead, which takes 10 ms. So many go in steps of eight, with barriers that keep
the steps apart. The gradient of each is the other, whereas each of many slices gets a whole array.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

#: Up to this many pieces are taken one by one.
FEW = 64
_AT_ONCE = 8
# The most elements in an average piece, for it to be worth copying at each step.
_SMALL = 1 << 16


def joined(pieces: Sequence[jax.Array], axis: int) -> jax.Array:
    if are_many_and_small(len(pieces), sum(piece.size for piece in pieces)):
        while len(pieces) > _AT_ONCE:
            groups = (pieces[at : at + _AT_ONCE] for at in range(0, len(pieces), _AT_ONCE))
            pieces = [lax.optimization_barrier(jnp.concatenate(group, axis)) for group in groups]
    return jnp.concatenate(pieces, axis)


def split(x: jax.Array, lengths: Sequence[int], axis: int) -> list[jax.Array]:
    if are_many_and_small(len(lengths), x.size):
        return _in_steps(x, lengths, axis)
    return list(lax.split(x, lengths, axis))


def _in_steps(x: jax.Array, lengths: Sequence[int], axis: int) -> list[jax.Array]:
    """All groups but the last are of one size, so that they can share their kernels."""
    if len(lengths) <= _AT_ONCE:
        return list(lax.split(x, lengths, axis))
    each = next(n for n in (_AT_ONCE**i for i in itertools.count()) if n * _AT_ONCE >= len(lengths))
    groups = [lengths[at : at + each] for at in range(0, len(lengths), each)]
    parts = map(lax.optimization_barrier, lax.split(x, [*map(sum, groups)], axis))
    pairs = zip(parts, groups, strict=True)
    return [piece for part, group in pairs for piece in _in_steps(part, group, axis)]


def are_many_and_small(count: int, elements: int) -> bool:
    return count > FEW and isinstance(elements, int) and elements <= count * _SMALL


def resized(x: jax.Array, size: int, axis: int = -1) -> jax.Array:
    """`x` cut, or padded with zeros, at the end of an axis."""
    if x.shape[axis] == size:
        return x
    config = [(0, 0, 0)] * x.ndim
    config[axis] = 0, size - x.shape[axis], 0
    return lax.pad(x, x.dtype.type(0), config)
