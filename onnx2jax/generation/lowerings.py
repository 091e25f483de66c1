"""The nodes that `generate` puts around a decoder, to suit it to a cache of fixed capacity."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.dtypes import DType
from onnx2jax.lowering import INTERNAL, Array, Tensor, lowering


@lowering("AsDeclared", domain=INTERNAL)
def as_declared(x: jax.Array, *, dtype: DType) -> jax.Array:
    return x.astype(dtype)


@lowering("Flag", domain=INTERNAL, folds=True)
def flag(*, rank: int, value: bool) -> Array:
    return np.full((1,) * rank, value)


@lowering("PromptInputs", domain=INTERNAL, shape_only=("tokens",))
def prompt_inputs(tokens: Tensor, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    columns = jnp.arange(tokens.shape[1])
    mask = columns < lengths[:, None]
    return mask, jnp.where(mask, columns, 0)  # padding may reach beyond the position table


@lowering("LastToken", domain=INTERNAL)
def last_token(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return _rows(x, lengths[:, None] - 1, 1)


@lowering("TokenInputs", domain=INTERNAL, shape_only=("cache",))
def token_inputs(
    lengths: jax.Array, cache: Tensor, *, axis: int, in_place: bool
) -> tuple[jax.Array, jax.Array]:
    capacity, lengths = cache.shape[axis], lengths[:, None]
    if in_place:
        return jnp.arange(capacity) < lengths, lengths - 1
    return jnp.arange(capacity) >= capacity - lengths, lengths - 1


@lowering("PastRows", domain=INTERNAL)
def past_rows(cache: jax.Array, lengths: jax.Array, *, axis: int, in_place: bool) -> jax.Array:
    """The model appends to its past, so the padding goes first.

    A gap before the new token would upset whatever counts rows, such as a sliding window.
    """
    if in_place:
        return cache
    capacity = cache.shape[axis]
    return _rows(cache, jnp.arange(capacity - 1) - (capacity - lengths[:, None]), axis)


@lowering("NewRow", domain=INTERNAL)
def new_row(present: jax.Array, lengths: jax.Array, *, axis: int, in_place: bool) -> jax.Array:
    if in_place:
        return _rows(present, lengths[:, None] - 1, axis)
    return jax.lax.index_in_dim(present, -1, axis)


def _rows(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """Each sequence's own rows along an axis. A negative index gives row 0."""
    return jax.vmap(lambda one, rows: jnp.take(one, rows, axis - 1, mode="clip"))(x, indices)
