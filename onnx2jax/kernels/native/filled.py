"""The native kernel for a few rows times a partly filled buffer, which it reads where it lies."""

import jax
import numpy as np

from onnx2jax.kernels.filled import Product
from onnx2jax.kernels.kernel import Kernel
from onnx2jax.kernels.native import library


def _run(job: Product) -> jax.Array:
    operands = job.left, job.buffer, job.length.astype(np.int32).reshape(1)
    return library.call(
        "filled", operands, [library.floats(job.shape)], [job.turned], stackable=(0, 1)
    )


PRODUCT = Kernel[Product]("native", _run, lambda job: library.takes(job.left, job.buffer))
