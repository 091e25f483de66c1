"""The native kernels that normalise rows."""

import math
from dataclasses import dataclass

import jax

from onnx2jax import dtypes
from onnx2jax.kernels.kernel import Kernel, Pullback
from onnx2jax.kernels.native import library

# XLA fuses a small one with its neighbours, which saves more than the kernel does.
_FEWEST_ELEMENTS = 256
# The kernels add up a row in order, which would lose digits in a longer one.
_LONGEST_ROW = 1 << 16


@jax.tree_util.register_dataclass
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
        and not dtypes.is_denormal(job.epsilon, job.x.dtype)
        and math.prod(row) <= _LONGEST_ROW
        and all(x is None or x.shape == row for x in factors)
    )


def _run(job: Normalization, cotangent: jax.Array | None = None) -> jax.Array:
    rows = job.x.reshape(-1, math.prod(job.x.shape[job.axis :]))
    kernel, last, stackable = "normalization", job.bias, [0]
    if cotangent is not None:
        kernel, last, stackable = "normalization_gradient", cotangent, [0, 2]
    operands = rows, job.scale.ravel(), library.absent() if last is None else last.ravel()
    results = [library.floats(rows.shape)]
    y = library.call(kernel, operands, results, [job.centres], [job.epsilon], stackable)
    return y.reshape(job.x.shape)


NORMALIZATION = Kernel[Normalization](
    "native", _run, _supports, pullback=Pullback(lambda job, cotangent: [_run(job, cotangent)])
)


def _softmax(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    return library.call("softmax", [rows], [library.floats(rows.shape)], stackable=[0]).reshape(
        x.shape
    )


#: Along the last axis.
SOFTMAX = Kernel[jax.Array](
    "native",
    _softmax,
    lambda x: library.takes(x) and x.size >= _FEWEST_ELEMENTS and 32 <= x.shape[-1] <= _LONGEST_ROW,
)
