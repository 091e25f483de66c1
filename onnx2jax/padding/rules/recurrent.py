"""Recurrent layers. The true number of steps becomes each row's sequence length."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.common import check_lengths
from onnx2jax.padding.values import Padded, masked, same_shape
from onnx2jax.sizes.expressions import (
    Size,
    capacity,
    is_proved,
    note_product,
    require,
    same,
    traced,
)


@rule("RNN", "GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM")
def recurrence(call: Call) -> Any:
    rows = 0 if call["layout"] else 1
    states = [name for name in ("initial_h", "initial_c") if call[name] is not None]
    batch = call["x"].shape[rows]
    for name in states:
        batch = same(batch, call[name].shape[rows])
    if call["sequence_lens"] is not None:
        [batch] = same_shape([batch], call["sequence_lens"].shape)
    changes = {name: fixed_along(call[name], [1 - rows, 2]) for name in states}
    changes["x"], limits = fixed_along(call["x"], [2]), call["sequence_lens"]
    steps, quantizes = changes["x"].shape[1 - rows], call.node.op_type == "DynamicQuantizeLSTM"
    if limits is not None:
        check_lengths(call, limits, steps)
    if isinstance(steps, Size) or quantizes:
        require(is_proved(steps) or steps > 0)
        lengths = jnp.full(capacity(batch), traced(steps), np.int32)
        lengths = lengths if limits is None else jnp.minimum(call.lifted(limits).array, lengths)
        limits = Padded(lengths, (batch,))
    changes["sequence_lens"] = limits
    if quantizes:  # by the range of all rows, so padded ones must start at zero and take no step
        changes = {name: masked(x, 0) for name, x in changes.items()}
    note_product(steps, batch, math.prod(call["w"].shape) + math.prod(call["r"].shape))
    y, *lasts = call.unchecked().run(**changes)
    if is_proved(steps) and call["sequence_lens"] is None:
        # A length of zero clears the state, but a sequence of no steps leaves it as it was.
        for index, name in enumerate(("initial_h", "initial_c")[: len(lasts)]):
            if name in states and lasts[index] is not None:
                first = call.lifted(call[name]).array
                lasts[index] = jnp.where(traced(steps) > 0, lasts[index], first)
    if call["layout"]:
        return *carried([y], (batch, steps)), *carried(lasts, (batch,))
    return *carried([y], (steps, 0, batch)), *carried(lasts, (0, batch))
