"""The least and the greatest element that a tensor can hold, as far as the graph shows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Graph, Node
from onnx2jax.padding.values import Padded, Sized

Extremes = tuple[float, float]

#: Their results hold each element of their first input once.
REARRANGING = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
_PICKING = "Compress", "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile"
_ANY = -math.inf, math.inf
_DEEPEST = 32


@dataclass(frozen=True)
class Analysis:
    graph: Graph
    values: Mapping[str, Any]
    _found: dict[str, Extremes] = field(default_factory=dict)

    def of(self, name: str, depth: int = 0) -> Extremes:
        value, node = self.values[name], self.graph.producers.get(name)
        if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biuf":
            return value.min().item(), value.max().item()
        if isinstance(value, Sized):
            bounds = [x if np.isscalar(x) else x.ledger.bounds(x) for x in value.items.flat]
            return min(map(np.min, bounds)).item(), max(map(np.max, bounds)).item()
        if value.dtype == bool:
            return 0, 1
        if name not in self._found:
            is_followed = node and depth < _DEEPEST and name == node.outputs[0]
            low, high = self._result(node, depth + 1) if node and is_followed else _ANY
            limits = np.iinfo(value.dtype) if value.dtype.kind in "iu" else None
            if limits and not limits.min <= low <= high <= limits.max:  # it may wrap
                low, high = limits.min, limits.max
            elif dtypes.is_float(value.dtype) and value.dtype.itemsize < 4:  # it may round up
                low, high = _ANY
            self._found[name] = low, high
        return self._found[name]

    def _result(self, node: Node, depth: int) -> Extremes:
        def operand(index: int) -> Extremes:
            return self.of(node.inputs[index], depth) if node.input(index) else _ANY

        def room(name: str) -> tuple[int, ...]:
            x = self.values[name]
            return tuple((x.data if isinstance(x, Padded) else x).shape)

        if node.is_op(*REARRANGING, *_PICKING):
            return operand(0)
        if node.is_op("ArgMax", "ArgMin"):
            return 0, room(node.inputs[0])[node.attribute("axis")] - 1
        if node.is_op("NonZero"):
            return 0, max(room(node.inputs[0]), default=1) - 1
        if node.is_op("ReduceSum", "CumSum"):
            terms = math.prod(room(node.inputs[0]))
            terms //= math.prod(room(node.outputs[0])) or 1 if node.is_op("ReduceSum") else 1
            low, high = operand(0)
            return min(low * terms, 0), max(high * terms, 0)
        if node.is_op("ReduceMax", "ReduceMin"):  # of nothing, it is the type's limit
            return _ANY if isinstance(self.values[node.inputs[0]], Padded) else operand(0)
        if node.is_op("Mod") and not node.attribute("fmod") and operand(1)[0] > 0:
            return 0, operand(1)[1] - dtypes.is_integer(self.values[node.outputs[0]].dtype)
        if node.is_op("Clip"):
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
