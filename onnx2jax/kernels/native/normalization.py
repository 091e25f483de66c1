"""The native kernels that normalise rows."""

import math

import jax

from onnx2jax import dtypes
from onnx2jax.kernels.kernel import NativeKernel, Pullback
from onnx2jax.kernels.native import library
from onnx2jax.kernels.normalization import Normalization, Softmax

# XLA fuses a small one with its neighbours, which saves more than the kernel does.
_FEWEST_ELEMENTS = 256
# The kernels add up a row in order, which would lose digits in a longer one.
_LONGEST_ROW = 1 << 16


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


NORMALIZATION = NativeKernel[Normalization](
    "native", _run, _supports, pullback=Pullback(lambda job, cotangent: [_run(job, cotangent)])
)


def _supports_softmax(job: Softmax) -> bool:
    x = job.x
    is_of_rows = job.axis == x.ndim - 1 and library.takes(x)
    return is_of_rows and x.size >= _FEWEST_ELEMENTS and 32 <= x.shape[-1] <= _LONGEST_ROW


def _softmax(job: Softmax) -> jax.Array:
    rows = job.x.reshape(-1, job.x.shape[-1])
    y = library.call("softmax", [rows], [library.floats(rows.shape)], stackable=[0])
    return y.reshape(job.x.shape)


SOFTMAX = NativeKernel("native", _softmax, _supports_softmax)
