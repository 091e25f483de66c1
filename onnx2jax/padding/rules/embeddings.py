"""Embeddings of tokens and of their positions."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched,
)
from onnx2jax.padding.rules.common import broadcasts_to
from onnx2jax.padding.values import Padded, broadcast, masked, same_shape
from onnx2jax.sizes.expressions import (
    capacity,
    fixed,
    require,
)


@rule("onnx2jax.Rotary")
def rotary(call: Call) -> Any:
    names = "x", "cos", "sin"
    call = stretched(call, *names)
    shape = broadcast(*(call[name].shape for name in names))
    fixed(shape[-1])
    return carried(call.run(**{name: call[name] for name in names}), shape)


@rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding", "com.microsoft.MRotaryEmbedding")
def rotary_embedding(call: Call) -> Any:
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


@rule("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embedding(call: Call) -> Any:
    names = [name for name in ("segment_ids", "position_ids", "mask") if call[name] is not None]
    for name in names:
        (same_shape if name == "mask" else broadcasts_to)(call[name].shape, call["input_ids"].shape)
    ids, table = call.lifted(call["input_ids"]), call["position_embedding"]
    changes = {name: masked(call[name], 0) for name in names}
    if call["position_ids"] is None:
        require(ids.shape[1] <= table.shape[0])
        if (room := ids.data.shape[1]) > fixed(table.shape[0]):
            changes["position_embedding"] = call.lifted(table).with_room((room, table.shape[1]))
    return carried(call.run(input_ids=ids.masked(0), **changes), ids.shape)
