"""The native kernels for a layer's activation, which a derivative takes apart from the layer."""

from collections.abc import Sequence
from typing import Any

import jax

from onnx2jax.kernels.epilogue import Activation, Operation
from onnx2jax.kernels.kernel import NativeKernel, Pullback
from onnx2jax.kernels.native import library

# XLA is as quick for the others, and for a few elements it saves a call.
_COSTLY = (Operation.SWISH, Operation.GELU, Operation.GELU_BY_TANH)
_FEWEST_ELEMENTS = 1 << 12


def _supports(job: Activation) -> bool:
    is_costly = len(job.step.native) == 1 and job.step.native[0][0] in _COSTLY
    return is_costly and library.takes(job.x) and job.x.size >= _FEWEST_ELEMENTS


def _run(job: Activation, cotangent: Any = None) -> jax.Array:
    factors = library.absent() if cotangent is None else cotangent.ravel()
    operands, numbers = [job.x.ravel(), factors], (*job.step.native[0], 0)[:2]
    stackable = [0] if cotangent is None else [0, 1]
    y = library.call("activation", operands, [library.floats([job.x.size])], [], numbers, stackable)
    return y.reshape(job.x.shape)


def _pull(job: Activation, cotangent: jax.Array) -> Sequence[jax.Array]:
    return [_run(job, cotangent)]


ACTIVATION = NativeKernel("native", _run, _supports, pullback=Pullback(_pull))


def _positive(x: jax.Array) -> jax.Array:
    flags = jax.ShapeDtypeStruct((x.size,), bool)
    return library.call("positive", [x.ravel()], [flags], stackable=[0]).reshape(x.shape)


#: `x > 0`. XLA would put that off until the gradient, and keep `x`, which is four times the size.
POSITIVE = NativeKernel[jax.Array](
    "native", _positive, lambda x: library.takes(x) and x.size >= 1 << 15
)
