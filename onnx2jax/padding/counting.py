"""Finding a bound for a computed size: a count of true flags is at most the number of flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Graph
from onnx2jax.lowering import Context
from onnx2jax.padding.call import Call
from onnx2jax.padding.ledger import Ledger
from onnx2jax.padding.values import Padded, Sized

_MOST_ITEMS = 16
_KEEPING = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"


@dataclass(frozen=True)
class Counts:
    graph: Graph
    values: Mapping[str, Any]
    ctx: Context
    ledger: Ledger
    _found: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """The value; as sizes, if it is computed from such counts and from other sizes alone."""
        value, node = self.values[name], self.graph.producers.get(name)
        size = value.size if isinstance(value, jax.Array) else None
        is_small = isinstance(size, int) and size <= _MOST_ITEMS  # in an export it is symbolic
        if node is None or not is_small or not dtypes.is_integer(value.dtype):
            return value
        if name in self._found:
            return self._found[name]
        if node.is_op("ReduceSum") and value.size == 1 and self._holds_flags(node.inputs[0]):
            flags = self.values[node.inputs[0]]
            most = (flags.data if isinstance(flags, Padded) else flags).size
            value = Sized.of([self.ledger.count(value.reshape(()), most)], value.shape, np.int64)
        elif not node.subgraphs:
            inputs = {read: self[read] for read in node.reads}
            if any(x is not self.values[read] for read, x in inputs.items()):
                value = Call(node, inputs, self.ctx, self.ledger).results()[name]
        return self._found.setdefault(name, value)

    def _holds_flags(self, name: str) -> bool:
        while (node := self.graph.producers.get(name)) and node.is_op(*_KEEPING):
            name = node.inputs[0]
            if self.values[name].dtype == bool:
                return True
        return False
