"""cuDNN's fused attention, for half-precision operands on one NVIDIA GPU.

It is given only the plainest job: no scale, and a finite bias whose largest entry in each row is 0.
Masks, rows without a key, batching and derivatives are all dealt with in JAX.
"""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.kernels.attention_kernels import Attention, broadcasts
from onnx2jax.kernels.kernel import Kernel

# What JAX gives a masked key in float16. cuDNN miscounts with much larger magnitudes.
_MASKED = -(2.0**15)
# A fill at least this low is there to hide a key. It is onnxruntime's own.
_HIDING = -1e4
# In float32, a bias this low swallows the scores that are added to it.
_SWALLOWING = -(2.0**28)
# The bias is stored whole, while the plain form makes it block by block.
_LARGEST_BIAS = 1 << 28


def _supports(job: Attention) -> bool:
    q, k, v = job.query, job.transposed_key, job.value
    if job.half is None or not q.ndim == k.ndim == v.ndim == 4:
        return False
    if not all(isinstance(size, int) and size for size in (*q.shape, *k.shape, *v.shape)):
        return False
    (batch, heads, queries, features), (_, shared, keys, _) = q.shape, v.shape
    masks = [x for x in (job.kept, job.bias) if x is not None]
    mesh = jax.typeof(q).sharding.mesh
    return (
        (k.shape, v.shape) == ((batch, shared, features, keys), (batch, shared, keys, features))
        and heads % shared == 0
        and min(queries, keys) > 1  # cuDNN's versions differ on those
        and all(x is None or (x.size == 1 and x.ndim <= 4) for x in (job.scale, job.fill))
        and (job.kept is None or _hides(job))
        and all(broadcasts(x.shape, (batch, heads, queries, keys)) for x in masks)
        and (not masks or math.prod(_bias_shape(job)) <= _LARGEST_BIAS)
        and mesh.size <= 1  # JAX splits the queries over devices, but not always their bias
        and not mesh.manual_axes
        and _is_offered(features)
    )


def _hides(job: Attention) -> bool:
    """Whether the fill may be added to a score, in place of replacing it."""
    highest = _HIDING if job.bias is None else _SWALLOWING  # a bias may lower the kept keys too
    return isinstance(job.fill, np.ndarray) and job.fill.item() <= highest


def _bias_shape(job: Attention) -> tuple[int, ...]:
    """cuDNN broadcasts a bias over the batch and the heads, but not over positions."""
    shapes = (x.shape for x in (job.kept, job.bias) if x is not None)
    return jnp.broadcast_shapes((1, 1, job.query.shape[2], job.value.shape[2]), *shapes)


@cache
def _is_offered(features: int) -> bool:
    """JAX knows whether cuDNN is installed, and which widths of head it takes on this GPU."""
    x = jax.ShapeDtypeStruct((1, 2, 1, features), jnp.float16)
    try:
        jax.eval_shape(lambda x: _fused(x, x, x, None), x)
    except RuntimeError:  # of which NotImplementedError is one
        return False
    return True


def _run(job: Attention) -> jax.Array:
    q, k, v = (x.astype(job.half) for x in (job.query, job.transposed_key, job.value))
    q, dtype = q.astype(jnp.float32), q.dtype
    if job.scale is not None:
        q = q / job.scale if job.divide else q * job.scale
    bias = None if job.bias is None else job.bias.astype(jnp.float32)
    if job.kept is not None:
        penalty = jnp.where(job.kept, 0, jnp.asarray(job.fill, jnp.float32))
        bias = penalty if bias is None else penalty + bias
    if bias is None:
        return _attend(q.astype(dtype), k.mT, v, None)
    bias = jnp.broadcast_to(bias, _bias_shape(job))
    peak = bias.max(-1, keepdims=True)
    empty, ignored = peak == -np.inf, peak <= _SWALLOWING  # rows in which no score counts
    if job.kept is not None:
        ignored |= ~jnp.atleast_1d(job.kept).any(-1, keepdims=True)
    bias = jnp.where(empty, 0, jnp.maximum(bias - peak, _MASKED))
    # A key that no query sees is padding. It may hold anything, even what outweighs its bias.
    unseen = ((bias == _MASKED) | empty | ignored).all((1, 2), keepdims=True)
    k = jnp.where(unseen, 0, k).mT
    y = _attend(jnp.where(ignored, 0, q).astype(dtype), k, v, bias.astype(dtype))
    return jnp.where(empty, 0 if job.clears else np.nan, y)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
    operands = *(x.swapaxes(1, 2) for x in (q, k, v)), bias
    y: jax.Array = _fused(*lax.stop_gradient(operands))
    return y.swapaxes(1, 2)


@jax.custom_batching.custom_vmap
def _fused(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, bias, scale=1.0, implementation="cudnn")


@_fused.def_vmap
def _(size: int, mapped: list[bool | None], *operands: Any) -> tuple[jax.Array, bool]:
    """The mapped axis joins the batch. JAX's own rule fails on a bias that heads share."""
    shape = operands[0].shape[-4:]

    def joined(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (size, shape[0], *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    return _fused(*jax.tree.map(joined, operands)).reshape(size, *shape), True


ATTENTION = Kernel[Attention]("cudnn", _run, _supports, runs_on="cudnn")
