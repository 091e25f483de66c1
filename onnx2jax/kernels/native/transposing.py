"""The native kernel that transposes."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import jax

from onnx2jax.kernels.kernel import NativeKernel
from onnx2jax.kernels.native import library

_FEWEST_ELEMENTS = 1 << 14


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposition:
    x: jax.Array
    order: tuple[int, ...]

    @cached_property
    def parts(self) -> tuple[int, ...] | None:
        """The sizes of four runs of axes, if it just swaps the middle two."""
        axes, shape = range(self.x.ndim), self.x.shape
        for a, b, c in itertools.combinations(range(len(axes) + 1), 3):
            if self.order == (*axes[:a], *axes[b:c], *axes[a:b], *axes[c:]):
                return tuple(map(math.prod, (shape[:a], shape[a:b], shape[b:c], shape[c:])))
        return None


def _supports(job: Transposition) -> bool:
    if not library.takes(job.x) or job.x.size < _FEWEST_ELEMENTS or not job.parts:
        return False
    return min(job.parts[1:3]) > 1


def _run(job: Transposition) -> jax.Array:
    batch, rows, columns, each = job.parts or ()
    result = library.floats((batch, columns, rows, each))
    x = job.x.reshape(batch, rows, columns, each)
    y = library.call("transpose", [x], [result], stackable=[0])
    return y.reshape([job.x.shape[axis] for axis in job.order])


TRANSPOSE = NativeKernel[Transposition]("native", _run, _supports)
