"""The state of a loop. Under a transformation its shapes may change, within bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.padding.call import Call
from onnx2jax.padding.rules.common import no_rule
from onnx2jax.padding.rules.subgraphs import like, tensors
from onnx2jax.padding.values import Padded
from onnx2jax.sizes.expressions import Dim, agree, capacity, holds, larger, traced

#: Which tensor, and which of its axes.
Axis = tuple[int, int]
#: What the program carries: the tensors' data, and the true sizes that change.
Packed = tuple[list[jax.Array], dict[Axis, jax.Array]]


@dataclass
class State:
    call: Call
    initial: list[Padded]
    #: The most iterations that there can be, if that is known.
    trips: int | None
    #: For each axis whose size changes, the room that it gets. Tracing the body revises it.
    rooms: dict[Axis, int] = field(default_factory=dict)

    def packed(self, state: Sequence[Padded]) -> Packed:
        arrays = [
            x.with_room(self._with(i, first.data.shape, self.rooms)).array
            for i, (x, first) in enumerate(zip(state, self.initial, strict=True))
        ]
        sizes = {(i, at): jnp.asarray(traced(state[i].shape[at]), np.int32) for i, at in self.rooms}
        return arrays, sizes

    def unpacked(self, packed: Packed) -> list[Padded]:
        arrays, values = packed
        sizes = {at: self.call.env.count(values[at], self.rooms[at]) for at in self.rooms}
        shapes = (self._with(i, x.shape, sizes) for i, x in enumerate(self.initial))
        return [*map(Padded.of, arrays, shapes)]

    def following(self, state: list[Padded], values: list[Any]) -> Packed:
        """What an iteration has made of the state."""
        if self.call.env.can_fall_back:
            return like(self.call, values, self.initial), {}
        results = tensors(self.call, values)
        for i, (x, y) in enumerate(zip(state, results, strict=True)):
            if x.ndim != y.ndim:
                raise no_rule(self.call, "while the rank of its state changes")
            for axis, (old, new) in enumerate(zip(x.shape, y.shape, strict=True)):
                if not agree(old, new):
                    self.rooms[i, axis] = self._room((i, axis), old, new)
        return self.packed(results)

    def _room(self, at: Axis, old: Dim, new: Dim) -> int:
        first = capacity(self.initial[at[0]].shape[at[1]])
        if at not in self.rooms:
            return max(first, capacity(new), 1)
        if holds(new <= self.rooms[at]):
            return self.rooms[at]
        if self.trips is None:
            raise no_rule(self.call, "while its state grows without a bound")
        return max(self.rooms[at], first + self.trips * capacity(larger(new - old, 0)))

    @staticmethod
    def _with(i: int, shape: Sequence[Dim], changes: dict[Axis, Any]) -> list[Dim]:
        return [changes.get((i, axis), size) for axis, size in enumerate(shape)]
