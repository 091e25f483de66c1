"""Unrolling a loop under a transformation, where only its known state can give it fixed shapes."""

import itertools
from typing import Any

import numpy as np

from onnx2jax.lowering import is_known
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.subgraphs import run_subgraph


@rule("Loop", first=True)
def unrolled(call: Call) -> Any:
    body, limit, going = call["body"], call["limit"], call["condition"]
    if not call.ctx.under_transform or not is_known([limit, going]):
        return NotImplemented
    state, rows = call.inputs[2:], []
    is_counted = going is None and limit is not None
    for index in itertools.count() if limit is None else range(limit.item()):
        if not (is_counted or is_known(going)):
            return NotImplemented
        if not (going is None or is_counted or going.item()):
            break
        named = zip((np.array(index), np.array(True)), body.inputs, strict=False)
        scalars = [x.reshape(1) if name in body.vectors else x for x, name in named]
        going, *results = run_subgraph(call, body, [*scalars, *state], index)
        state, outputs = results[: len(state)], results[len(state) :]
        rows.append(outputs)
    columns = zip(*rows, strict=True)
    return *state, *(call.op("ConcatFromSequence", [*x], axis=0, new_axis=1) for x in columns)
