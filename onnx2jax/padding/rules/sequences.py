"""Sequences of a fixed length, and optionals. Their items may be padded."""

from typing import Any

import numpy as np

from onnx2jax.lowering import normalize_axis
from onnx2jax.padding.call import Call, rule
from onnx2jax.padding.rules.slicing import parts
from onnx2jax.padding.values import vector
from onnx2jax.sizes.expressions import fixed, require


@rule("SequenceConstruct")
def construct(call: Call) -> Any:
    return call.inputs


@rule("Optional", "OptionalGetElement")
def element(call: Call) -> Any:
    return call.inputs[0]


@rule("OptionalHasElement")
def has_element(call: Call) -> Any:
    return np.array(True)


@rule("SequenceLength")
def length(call: Call) -> Any:
    return np.array(len(call["sequence"]), np.int64)


@rule("SequenceAt", "SequenceErase", "SequenceInsert")
def by_position(call: Call) -> Any:
    """Run the lowering on the items' numbers."""
    items = [*call["sequence"], call["tensor"]]
    numbers, new = [*range(len(items) - 1)], np.array(len(items) - 1)
    changes = {"tensor": new} if call["tensor"] is not None else {}
    [found] = call.run(sequence=numbers, **changes)
    return [items[int(i)] for i in found] if isinstance(found, list) else items[int(found)]


@rule("SplitToSequence")
def split_to_sequence(call: Call) -> Any:
    x, split, lengths = call.lifted(call["data"]), call["split"], call.dims("split")
    axis = normalize_axis(call["axis"], x.ndim)
    if split is None or split.ndim == 0:
        each, size = fixed(lengths[0]) if lengths else 1, fixed(x.shape[axis])
        require(each > 0)
        lengths = [min(each, size - start) for start in range(0, size, each)]
    items = parts(x, axis, lengths, len(lengths))
    if call["keepdims"] or split is not None:
        return items
    return [call.op("Squeeze", item, vector([axis])) for item in items]


@rule("ConcatFromSequence")
def concat_from_sequence(call: Call) -> Any:
    items, axis = call["sequence"], call["axis"]
    if call["new_axis"]:
        items = [call.op("Unsqueeze", item, vector([axis])) for item in items]
    return call.op("Concat", *items, axis=axis)
