"""The native kernels for norms, softmax and activations."""

import math
from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.kernels.epilogue import Activation, Operation
from onnx2jax.kernels.kernel import NativeKernel, Pullback
from onnx2jax.kernels.native import library
from onnx2jax.kernels.normalization import Normalization, Softmax

# XLA fuses a small one with its neighbours, which saves more than the kernel does.
_FEWEST_ELEMENTS = 256
# The kernels add up a row in order, which would lose digits in a longer one.
_LONGEST_ROW = 1 << 16
# XLA is as quick for other activations, and for a few elements it saves a call.
_COSTLY = (Operation.SWISH, Operation.GELU, Operation.GELU_BY_TANH)
_FEWEST_ACTIVATED = 1 << 12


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


def _supports_activation(job: Activation) -> bool:
    is_costly = len(job.step.native) == 1 and job.step.native[0][0] in _COSTLY
    return is_costly and library.takes(job.x) and job.x.size >= _FEWEST_ACTIVATED


def _activate(job: Activation, cotangent: Any = None) -> jax.Array:
    """A derivative takes a layer's activation apart from the layer."""
    factors = library.absent() if cotangent is None else cotangent.ravel()
    operands, numbers = [job.x.ravel(), factors], (*job.step.native[0], 0)[:2]
    stackable = [0] if cotangent is None else [0, 1]
    y = library.call("activation", operands, [library.floats([job.x.size])], [], numbers, stackable)
    return y.reshape(job.x.shape)


ACTIVATION = NativeKernel(
    "native",
    _activate,
    _supports_activation,
    pullback=Pullback(lambda job, dy: [_activate(job, dy)]),
)


def _positive(x: jax.Array) -> jax.Array:
    flags = jax.ShapeDtypeStruct((x.size,), bool)
    return library.call("positive", [x.ravel()], [flags], stackable=[0]).reshape(x.shape)


#: `x > 0`. XLA would put that off until the gradient, and keep `x`, which is four times the size.
POSITIVE = NativeKernel[jax.Array](
    "native", _positive, lambda x: library.takes(x) and x.size >= 1 << 15
)
