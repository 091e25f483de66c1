"""The native kernel for attention, which holds the scores of only a few queries at a time."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.attention_kernels import Attention, broadcasts
from onnx2jax.kernels.kernel import Kernel, Pullback
from onnx2jax.kernels.native import library
from onnx2jax.support.extent import Extent

# It packs the keys in each call, which fewer queries for each do not repay.
_FEWEST_QUERIES = 6
# A mask is stored whole for the kernel, while the plain form makes it block by block.
_LARGEST_MASK = 1 << 24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Heads:
    """Attention over (batch, heads, positions, features). Query heads may share a key head."""

    attention: Attention
    #: Whether the keys and values come from a cache, which has its heads before its positions.
    cached: bool = False
    #: Its results are the sizes of the scores.
    extent: Extent | None = None

    @property
    def scores(self) -> tuple[int, ...]:
        return *self.attention.query.shape[:-1], self.attention.transposed_key.shape[-1]


def _supports(job: Heads) -> bool:
    a, scores = job.attention, job.scores
    q, k, v = a.query, a.transposed_key, a.value
    if not library.takes(q, k, v, a.scale, a.fill, a.bias) or not q.ndim == k.ndim == v.ndim >= 2:
        return False
    shared = k.shape[-3] if k.ndim > 2 else 1
    heads = q.shape[-3] if q.ndim > 2 else 1
    return (
        q.shape[:-3] == k.shape[:-3]
        and k.shape[:-2] == v.shape[:-2]
        and k.shape[-2:] == (q.shape[-1], v.shape[-2])
        and heads % shared == 0
        and heads // shared * q.shape[-2] >= _FEWEST_QUERIES
        and all(x is None or (x.size == 1 and x.ndim <= q.ndim) for x in (a.scale, a.fill))
        and all(x is None or _fits(x.shape, scores) for x in (a.kept, a.bias))
    )


def _fits(shape: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    return broadcasts(shape, scores) and math.prod(shape) <= _LARGEST_MASK


def _four(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *(1, *x.shape)[-3:])


def _call(kernel: str, job: Heads, positions: int, *more: jax.Array) -> jax.Array:
    """The kernel's result, as (batch, positions, heads, features)."""
    a, scores = job.attention, job.scores

    def mask(x: jax.Array | None, dtype: Any) -> Any:
        if x is None:
            return library.absent(dtype, 4)
        x = jnp.array(x, ndmin=max(len(scores), 3))
        batch = scores[:-3] if math.prod(x.shape[:-3]) > 1 else x.shape[:-3]
        return _four(jnp.broadcast_to(x, (*batch, *x.shape[-3:-1], scores[-1])))

    # The graph's own transposes are the inverses of these, and XLA drops both.
    q, k, v = _four(a.query).swapaxes(1, 2), _four(a.transposed_key.mT), _four(a.value)
    k, v = (k, v) if job.cached else (k.swapaxes(1, 2), v.swapaxes(1, 2))
    scale, fill = (1 if x is None else x.reshape(()) for x in (a.scale, a.fill))
    factors = jnp.array([1 / scale if a.divide else scale, fill], np.float32)
    sizes = library.absent(np.int32)
    if job.extent:
        *others, queries, keys = job.extent.results
        sizes = jnp.array([others[0] if len(others) == 2 else len(q), queries, keys], np.int32)
    operands = q, k, v, factors, mask(a.kept, bool), mask(a.bias, np.float32), sizes, *more
    result = library.floats((len(q), positions, q.shape[2], v.shape[3]))
    stackable = () if job.extent else (0, 1, 2, *range(7, len(operands)))
    flags = [not job.cached, a.clears]
    return library.call(kernel, operands, [result], flags, stackable=stackable, broadcast=(4, 5))


def _run(job: Heads) -> jax.Array:
    *leading, queries, _ = job.scores
    return _call("attention", job, queries).swapaxes(1, 2).reshape(*leading, queries, -1)


def _has_gradient(job: Heads) -> bool:
    q, v = job.attention.query.shape, job.attention.value.shape
    return job.extent is None and (*q[:-2], q[-1]) == (*v[:-2], v[-1])


def _pull(job: Heads, cotangent: jax.Array) -> list[jax.Array]:
    *leading, queries, keys = job.scores
    all_three = _call(
        "attention_gradient", job, queries + 2 * keys, _four(cotangent).swapaxes(1, 2)
    )
    parts = jnp.split(all_three, [queries, queries + keys], 1)
    q, k, v = (x.swapaxes(1, 2).reshape(*leading, -1, x.shape[3]) for x in parts)
    return [q, k.mT, v]


ATTENTION = Kernel[Heads]("native", _run, _supports, pullback=Pullback(_pull, _has_gradient, 3))
