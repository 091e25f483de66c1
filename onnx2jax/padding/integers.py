"""ONNX's operators on integer sizes, spelled out in the few functions that proofs know."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.ir import Node
from onnx2jax.sizes.expressions import Dim, Size, chosen, holds, larger, smaller


def spelled_out(node: Node, items: Sequence[Dim], dtype: DType) -> Dim | None:
    """One item of the node's result. None for another operator, or if a number might wrap."""
    items = [x if isinstance(x, Size) else int(x) for x in items]
    name = "FMod" if node.attributes.get("fmod") else node.op_type
    name = "IsTrue" if name == "Cast" and dtype.kind == "b" else name
    if name not in _OPERATORS:
        return None
    y = _OPERATORS[name](*items)
    if name in _BOUNDING and any(y is x for x in items):
        return y
    # A comparison subtracts its operands, which takes one more bit.
    operands = [x for x in items if name not in _BOUNDING or not isinstance(x, Size)]
    fits = all(_fits(2 * x, np.dtype(np.int64)) for x in operands)
    return y if fits and (dtype.kind == "b" or _fits(y, dtype)) else None


def _fits(x: Dim, dtype: DType) -> bool:
    most = min(np.iinfo(dtypes.canonical(dtype)).max, 2**52)  # intervals are floats
    return holds(x <= most) and holds(x >= -most)


def _signed(sign: Dim, x: Dim) -> Dim:
    return chosen(sign >= 0, x, -x)


def _magnitude(x: Dim) -> Dim:
    return larger(x, -x)


#: These may give a small result for operands of any size.
_BOUNDING = "Clip", "Max", "Min", "Mod", "Where"
_OPERATORS: dict[str, Callable[..., Dim]] = {
    "Abs": _magnitude,
    "Add": operator.add,
    "And": smaller,
    "Cast": lambda x: x,
    "Clip": lambda x, *bounds: reduce(smaller, bounds[1:], reduce(larger, bounds[:1], x)),
    "Div": lambda a, b: _signed(a, _signed(b, _magnitude(a) // _magnitude(b))),
    "Equal": operator.eq,
    "FMod": lambda a, b: _signed(a, _magnitude(a) % _magnitude(b)),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsTrue": lambda x: x != 0,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *items: reduce(larger, items),
    "Min": lambda *items: reduce(smaller, items),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda x: 1 - x,
    "Or": larger,
    "Sign": lambda x: smaller(larger(x, -1), 1),
    "Sub": operator.sub,
    "Where": chosen,
    "Xor": operator.ne,
}
