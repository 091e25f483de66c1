"""The least and the greatest element that a tensor can hold, as far as the graph shows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import DType
from onnx2jax.ir import Graph, Node
from onnx2jax.lowering import ChannelsLast
from onnx2jax.padding.values import Padded, Sized
from onnx2jax.sizes.expressions import Dim, Size

Extremes = tuple[float, float]

_ANY = -math.inf, math.inf
_DEEPEST = 32


@dataclass(frozen=True)
class ValueRanges:
    graph: Graph
    values: Mapping[str, Any]
    _found: dict[str, Extremes] = field(default_factory=dict)

    def of(self, name: str, depth: int = 0) -> Extremes:
        value, node = self.values[name], self.graph.producers.get(name)
        if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biuf":
            return value.min().item(), value.max().item()
        if isinstance(value, Sized):
            lows, highs = zip(*map(self._of_size, value.items.flat), strict=True)
            return min(lows), max(highs)
        if value.dtype == bool:
            return 0, 1
        if name not in self._found:
            is_followed = node and depth < _DEEPEST and name == node.outputs[0]
            found = self._result(node, depth + 1) if node and is_followed else _ANY
            self._found[name] = _rounded(*found, value.dtype)
        return self._found[name]

    @staticmethod
    def _of_size(size: Dim) -> Extremes:
        low, high = size.env.bounds(size) if isinstance(size, Size) else (size, size)
        return float(low), float(high)

    def _result(self, node: Node, depth: int) -> Extremes:
        def operand(index: int) -> Extremes:
            return self.of(node.inputs[index], depth) if node.input(index) else _ANY

        def capacities(name: str) -> tuple[int, ...]:
            x = self.values[name]
            return tuple((x.data if isinstance(x, Padded) else x).shape)

        if node.lowering.only_moves("select") or node.is_op("Cast"):
            return operand(0)
        if node.is_op("ArgMax", "ArgMin"):
            return 0, capacities(node.inputs[0])[node.attribute("axis")] - 1
        if node.is_op("NonZero"):
            return 0, max(capacities(node.inputs[0]), default=1) - 1
        first = self.values[node.inputs[0]] if node.input(0) else None
        is_full = isinstance(first, jax.Array | ChannelsLast) and 0 not in first.shape
        if node.is_op("ReduceSum", "CumSum"):
            terms, (low, high) = math.prod(capacities(node.inputs[0])), operand(0)
            if node.is_op("ReduceSum") and is_full:
                terms //= math.prod(capacities(node.outputs[0]))
            return min(low * max(terms, 1), 0), max(high * max(terms, 1), 0)
        if node.is_op("ReduceMax", "ReduceMin"):  # of nothing, it is the type's limit
            return operand(0) if is_full else _ANY
        is_integer = dtypes.is_integer(self.values[node.outputs[0]].dtype)
        if node.is_op("Mod") and not node.attribute("fmod") and operand(1)[0] > 0:
            return 0, operand(1)[1] - is_integer
        if node.is_op("Mod") and is_integer and operand(1)[0] > 0:
            return 1 - operand(1)[1], operand(1)[1] - 1
        if node.is_op("Div") and is_integer and operand(1)[0] > 0:
            quotients = [math.trunc(a / b) for a in operand(0) for b in operand(1)]
            return min(quotients), max(quotients)
        if node.is_op("Clip") and node.lowering.since >= 11:
            floor = operand(1) if node.input(1) else (-math.inf,) * 2
            ceiling = operand(2) if node.input(2) else (math.inf,) * 2
            low, high = map(min, map(max, operand(0), floor), ceiling)
            return low, high
        if not node.is_op("Add", "Sub", "Mul", "Max", "Min", "Concat", "Where"):
            return _ANY
        operands = range(node.is_op("Where"), len(node.inputs))
        lows, highs = zip(*map(operand, operands), strict=True)
        if node.is_op("Add"):
            return sum(lows), sum(highs)
        if node.is_op("Sub"):
            return lows[0] - highs[1], highs[0] - lows[1]
        if node.is_op("Mul"):
            corners = [a * b for a in operand(0) for b in operand(1)]
            return (min(corners), max(corners)) if np.isfinite(np.float64(corners)).all() else _ANY
        return (max if node.is_op("Max") else min)(lows), (min if node.is_op("Min") else max)(highs)


def _rounded(low: float, high: float, dtype: DType) -> Extremes:
    """The extremes of such numbers once they have this type."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if limits.min <= low <= high <= limits.max:
            return math.trunc(low), math.trunc(high)
        return limits.min, limits.max  # they may wrap
    if dtype not in (np.float32, np.float64):
        return _ANY
    with np.errstate(over="ignore"):
        return float(dtype.type(low)), float(dtype.type(high))
