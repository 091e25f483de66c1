"""Inputs that JAX has cut to 32 bits before the model sees them.

Nothing can bring their upper halves back. But the graph may show that they had some.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from onnx2jax import dtypes
from onnx2jax.errors import OperatorError
from onnx2jax.ir import Graph, Node, Weight
from onnx2jax.runtime.wide.nodes import MOVES

_WHOLE = (TensorProto.INT64, TensorProto.UINT64)
_OFFSETS = {"Add", "Sub", "Sum"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip"}
# The attributes that hold a lookup's keys.
_KEYS = ("keys_int64s", "keys_tensor", "cats_int64s", "replaced_value_int64")
# People take a time, a hash or a set of flags apart with these.
_SPLITS = {"Div", "Mod", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
_LOOKUPS = {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized"}
_REMEDY = "run the transformation inside `with jax.enable_x64(True):`."


def cut_input_risk(
    graph: Graph, constants: Mapping[str, Any], name: str, dtype: dtypes.DType
) -> str | None:
    """A warning for an input of this wide dtype, if one is due. A certain loss raises."""
    cut = f"JAX has cut the {dtype} input {name!r} to {dtypes.narrower(dtype)}, as x64 is off"
    readers = list(_readers(graph, name, ()))
    for node, _ in readers:
        if (large := next(_large_constants(node, constants), None)) is not None:
            raise OperatorError(
                f"{node} cannot run: the {dtype} value {large} does not fit in 32 bits, so the "
                f"input that it meets is meant to be as large. But {cut}. Call the model "
                f"directly, or {_REMEDY}"
            )
    if not dtypes.is_integer(dtype):
        is_rounded = readers and name not in graph.outputs and all(_rounds(x) for x, _ in readers)
        return None if is_rounded else f"{cut}. To keep all its digits, {_REMEDY}"
    if any(node.op_type in _LOOKUPS and place == 1 for node, place in readers):
        return None
    split = next((x for x, _ in _readers(graph, name, _OFFSETS) if x.op_type in _SPLITS), None)
    if split is None:
        return None
    return f"{cut}, and {split} takes it apart. If its values may be larger, {_REMEDY}"


def _readers(graph: Graph, name: str, through: Iterable[str]) -> Iterator[tuple[Node, int]]:
    """The nodes that do more than move the value, each with the place where it reads that."""
    names = {name}
    for node in graph.walk():
        moved = range(len(node.inputs))[MOVES.get(node.op_type, slice(0))]
        for place in (at for at, read in enumerate(node.inputs) if read in names):
            stays_whole = node.op_type == "Cast" and node.attributes["to"] in _WHOLE
            if place in moved or stays_whole or node.op_type in through:
                names.update(node.outputs)
            elif node.op_type not in ("Shape", "Size"):
                yield node, place


def _large_constants(node: Node, constants: Mapping[str, Any]) -> Iterator[Any]:
    given = [node.attributes[key] for key in _KEYS if key in node.attributes]
    if node.op_type in _OFFSETS | _COMPARISONS:
        given += [constants.get(name) for name in node.inputs]
    for x in given:
        values = np.asarray(x.value if isinstance(x, Weight) else x)
        if dtypes.is_wide(values.dtype) and values.dtype.kind != "c":
            yield from values[~(dtypes.fits_32_bits(values) | dtypes.is_end(values))][:1]


def _rounds(node: Node) -> bool:
    return node.op_type == "Cast" and node.attributes["to"] == TensorProto.FLOAT
