"""The standard RotaryEmbedding operator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.attention import rotate
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.registry import padding_rule
from onnx2jax.ops.tensor.indexing import check_bounds
from onnx2jax.padding.call import Call, carried, fixed_along
from onnx2jax.padding.values import Padded, broadcasts_to, masked
from onnx2jax.sizes.expressions import capacity, fixed, require


@lowering("RotaryEmbedding", since=23, untrained=("cos", "sin"), keeps="shape")
def rotary_embedding(
    ctx: Context,
    x: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    position_ids: jax.Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> jax.Array:
    packed = x.ndim == 3
    if packed and num_heads < 1:
        raise ValueError("an input of rank 3 needs num_heads")
    heads = x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads) if packed else x
    if 2 * cos.shape[-1] != (width := rotary_embedding_dim or heads.shape[-1]):
        raise ValueError(f"it rotates {width} features, but has {cos.shape[-1]} angles")
    if position_ids is not None:
        check_bounds(ctx, position_ids, cos.shape[0], from_end=False)
        cos, sin = (jnp.take(table, position_ids, axis=0) for table in (cos, sin))
    cos, sin = (jnp.expand_dims(table, 2 if packed else 1) for table in (cos, sin))
    return rotate(heads, cos, sin, interleaved=bool(interleaved)).reshape(x.shape)


@padding_rule("RotaryEmbedding")
def padded_rotary_embedding(call: Call) -> Any:
    shape, ids = call["x"].shape, call["position_ids"]
    rows = shape[0], shape[-2]
    if ids is None:
        for name in ("cos", "sin"):
            require(call[name].ndim == 3)
            broadcasts_to(call[name].shape, (*rows, fixed(call[name].shape[-1])))
    elif call.node.op_type == "MRotaryEmbedding":
        broadcasts_to(ids.shape, (3, *rows))
    elif ids.ndim == 2 or call.node.is_op("RotaryEmbedding"):
        require(ids.ndim == 2)
        broadcasts_to(ids.shape, rows)
    else:  # it is the first position alone
        steps = jnp.arange(capacity(rows[1]), dtype=np.int32)
        ids = Padded(call.lifted(ids).array.reshape(1, 1) + steps, (1, rows[1]))
    x = fixed_along(call["x"], [1, 3] if len(shape) == 4 else [2])
    changes = {name: call[name] for name in ("cos", "sin")} if ids is None else {}
    return carried(call.run(x=x, position_ids=masked(ids, 0), **changes), x.shape)
