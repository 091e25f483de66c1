"""The native kernels that normalise rows."""

import math
from dataclasses import dataclass

import jax

from onnx2jax.kernels.kernel import Kernel
from onnx2jax.kernels.native import library

# XLA fuses a small one with its neighbours, which saves more than the kernel does.
_FEWEST_ELEMENTS = 256
# The kernels add up a row in order, which would lose digits in a longer one.
_LONGEST_ROW = 1 << 16


@dataclass(frozen=True)
class Normalization:
    """Over the axes from `axis` on. Unless it `centres`, it divides by the root mean square."""

    x: jax.Array
    scale: jax.Array
    bias: jax.Array | None
    axis: int
    epsilon: float
    centres: bool


def _supports(job: Normalization) -> bool:
    row, factors = job.x.shape[job.axis :], (job.scale, job.bias)
    return (
        library.takes(job.x, *factors)
        and job.x.size >= _FEWEST_ELEMENTS
        and math.prod(row) <= _LONGEST_ROW
        and all(x is None or x.shape == row for x in factors)
    )


def _run(job: Normalization) -> jax.Array:
    rows = job.x.reshape(-1, math.prod(job.x.shape[job.axis :]))
    bias = library.absent() if job.bias is None else job.bias.reshape(-1)
    operands, results = (rows, job.scale.reshape(-1), bias), [library.floats(rows.shape)]
    y = library.call("normalization", operands, results, [job.centres], [job.epsilon])
    return y.reshape(job.x.shape)


NORMALIZATION = Kernel[Normalization]("native", _run, _supports)


def _softmax(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    return library.call("softmax", [rows], [library.floats(rows.shape)]).reshape(x.shape)


#: Along the last axis.
SOFTMAX = Kernel[jax.Array](
    "native",
    _softmax,
    lambda x: library.takes(x) and x.size >= _FEWEST_ELEMENTS and 32 <= x.shape[-1] <= _LONGEST_ROW,
)
