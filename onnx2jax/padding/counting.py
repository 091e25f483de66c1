"""Turning a computed tensor that decides a shape into sizes, where the graph gives it a bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Graph, Node
from onnx2jax.lowering import Context
from onnx2jax.padding.call import Call
from onnx2jax.padding.extremes import ValueRanges
from onnx2jax.padding.values import Sized
from onnx2jax.sizes.env import ShapeEnv
from onnx2jax.sizes.expressions import LONGEST, Dim, capacity

_MOST_ITEMS = 16
#: What these must know is their data, and no size.
_SELECTING = "Compress", "NonMaxSuppression", "NonZero", "Unique"


@dataclass(frozen=True)
class Counts:
    graph: Graph
    values: Mapping[str, Any]
    ctx: Context
    env: ShapeEnv
    _found: dict[str, Any] = field(default_factory=dict)
    #: Those that are right only down to `-LONGEST`, which is enough for the end of a Slice.
    _clipped: set[str] = field(default_factory=set)

    def for_node(self, node: Node) -> dict[str, Any]:
        """The inputs that decide its shapes."""
        static = () if node.is_op(*_SELECTING) else node.lowering.static
        return {name: self[name] for name in node.inputs_in(static)}

    def __getitem__(self, name: str) -> Any:
        """The value; as sizes, if it is computed from counts and other sizes, or has a bound."""
        value, node = self.values[name], self.graph.producers.get(name)
        size = value.size if isinstance(value, jax.Array) else None
        is_small = isinstance(size, int) and size <= _MOST_ITEMS  # in an export it is symbolic
        if node is None or not is_small:
            return value
        if name not in self._found:
            self._found[name] = self._as_sizes(name, node)
        return self._found[name]

    @cached_property
    def _extremes(self) -> ValueRanges:
        return ValueRanges(self.graph, self.values)

    def _as_sizes(self, name: str, node: Node) -> Any:
        value = self.values[name]
        is_integer = dtypes.is_integer(value.dtype)
        flags = self._flags(node.inputs[0]) if node.is_op("ReduceSum") else None
        if flags is not None and value.size == 1 and is_integer:
            most = math.prod(map(capacity, flags.shape))
            count = self.env.count(value.reshape(()), most, flags)
            return Sized.of([count], value.shape, self._dtype(name))
        if node.subgraphs or (self.env.can_fall_back and not is_integer):
            return value
        if flags is None:
            inputs = {read: self[read] for read in node.reads}
            if is_clipped := not self._clipped.isdisjoint(inputs):
                self._clipped.add(name)
            is_exact = not (is_clipped and node.is_op("Div", "Mod"))
            if is_exact and any(isinstance(x, Sized) for x in inputs.values()):
                ctx = replace(self.ctx, deciding={name})
                if isinstance(y := Call(node, inputs, ctx, self.env).results()[name], Sized):
                    return y
        if self.env.can_fall_back or not is_integer:
            return value
        low, high = self._extremes.of(name)
        if not high < LONGEST:
            return value
        (self._clipped.add if low <= -LONGEST else self._clipped.discard)(name)
        items = [self._bounded(item, low, math.floor(high)) for item in value.ravel()]
        return Sized.of(items, value.shape, self._dtype(name))

    def _bounded(self, item: jax.Array, low: float, high: int) -> Dim:
        if low > -LONGEST:
            least = math.floor(low)
            return (
                self.env.count(item.astype(dtypes.canonical(np.int64)) - least, high - least)
                + least
            )
        above = self.env.count(jnp.maximum(item, 0), max(high, 0))
        return above - self.env.count(-jnp.clip(item, -LONGEST, 0), LONGEST)

    def _dtype(self, name: str) -> Any:
        """With x64 off, an int32 may stand for an int64, as the sizes that it meets are."""
        dtype = self.values[name].dtype
        return np.int64 if dtype == dtypes.canonical(np.int64) else dtype

    def _flags(self, name: str) -> Any:
        """The booleans that the value holds, as numbers. None if it is anything else."""
        while (node := self.graph.producers.get(name)) and (
            node.lowering.only_moves("transpose") or node.is_op("Cast")
        ):
            name = node.inputs[0]
            if self.values[name].dtype == bool:
                return self.values[name]
        return None
