"""Recurrent layers. The true number of steps becomes each row's sequence length."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.sizes import Size, capacity, require, same, traced
from onnx2jax.padding.values import Padded, replaced


@rule("RNN", "GRU", "LSTM")
def recurrence(call: Call) -> Any:
    x, batch_first = fixed_along(call.lifted(call["x"]), [2]), call.node.attributes.get("layout", 0)
    rows = 0 if batch_first else 1
    steps, batch = x.shape[1 - rows], x.shape[rows]
    axes = {"x": rows, "sequence_lens": 0, "initial_h": rows, "initial_c": rows}
    given = {name: call.lifted(call[name]) for name in axes if call[name] is not None}
    for name, tensor in given.items():
        batch = same(batch, tensor.shape[axes[name]])
    changes: dict[str, Any] = {
        name: Padded.of(tensor.data, replaced(tensor.shape, axes[name], batch))
        for name, tensor in given.items()
    }
    for name in changes.keys() & {"initial_h", "initial_c"}:
        changes[name] = fixed_along(changes[name], [1 - rows, 2])
    changes["x"] = fixed_along(changes["x"], [2])
    if isinstance(steps, Size):
        require(steps > 0)
        lengths = jnp.full(capacity(batch), traced(steps), np.int32)
        limits = changes.get("sequence_lens")
        changes["sequence_lens"] = lengths if limits is None else jnp.minimum(limits.array, lengths)
    y, *lasts = call.run(**changes)
    if batch_first:
        return *carried([y], (batch, steps)), *carried(lasts, (batch,))
    return *carried([y], (steps, 0, batch)), *carried(lasts, (0, batch))
