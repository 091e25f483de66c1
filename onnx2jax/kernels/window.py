"""The geometry of a sliding window."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis in every field."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def spans(self) -> tuple[int, ...]:
        """How far the window reaches, with its dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.shape, self.dilations, strict=True))

    def output_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        return tuple((size + sum(pad) - span) // stride + 1 for size, pad, span, stride in axes)

    def along(self, axis: int) -> "Window":
        """This window on one spatial axis, leaving the others as they are."""

        def only(values: tuple[Any, ...], neutral: Any) -> tuple[Any, ...]:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        return Window(
            only(self.shape, 1),
            only(self.strides, 1),
            only(self.dilations, 1),
            only(self.pads, (0, 0)),
        )

    def padded(self, x: jax.Array, fill: Any = 0) -> jax.Array:
        if all(pad == (0, 0) for pad in self.pads):
            return x
        config = [(0, 0, 0), *((before, after, 0) for before, after in self.pads), (0, 0, 0)]
        return lax.pad(x, np.array(fill, x.dtype), config)

    @property
    def cells(self) -> list[tuple[int, ...]]:
        """In row-major order."""
        return list(itertools.product(*map(range, self.shape)))

    def tap(self, padded: jax.Array, cell: tuple[int, ...]) -> jax.Array:
        """What one cell of the window sees from each position."""
        batch, *sizes, channels = padded.shape
        starts = [k * d for k, d in zip(cell, self.dilations, strict=True)]
        stops = [a + n - s + 1 for a, n, s in zip(starts, sizes, self.spans, strict=True)]
        return lax.slice(padded, (0, *starts, 0), (batch, *stops, channels), (1, *self.strides, 1))

    def taps(self, padded: jax.Array) -> list[jax.Array]:
        return [self.tap(padded, cell) for cell in self.cells]

    def patches(self, x: jax.Array) -> jax.Array:
        """The taps side by side, by one gather: it compiles faster than their concatenation."""
        padded = self.padded(x)
        if len(self.cells) == 1:
            return self.tap(padded, self.cells[0])
        batch, *sizes, channels = padded.shape
        results = self.output_sizes(x.shape[1:-1])
        corners = np.moveaxis(np.indices(results), 0, -1) * self.strides
        places = corners[..., None, :] + np.multiply(self.cells, self.dilations)
        index = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), sizes).astype(np.int32)
        flat = lax.optimization_barrier(lax.collapse(padded, 1, -1))
        taken: jax.Array = flat.at[:, index].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return taken.reshape(batch, *results, len(self.cells) * channels)
