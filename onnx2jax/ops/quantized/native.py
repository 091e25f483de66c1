"""Layers with 8-bit weights, by the native kernel where their scales and zero points allow."""

import jax
import numpy as np

from onnx2jax.kernels.native.quantized import IntegerLayer
from onnx2jax.kernels.table import NATIVE_INTEGERS
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.detaching import Twin
from onnx2jax.ops.native import natively


def in_integers(
    ctx: Context,
    job: IntegerLayer,
    weight: tuple[Tensor, Tensor, Tensor | None],
    scaled: tuple[int, int],
    plain: Twin,
) -> jax.Array:
    """`weight` is the codes, scale and zero point; `scaled`, the scales' axis and block size."""
    (codes, scale, zero), (axis, block_size) = weight, scaled
    factors = [scale] if zero is None else [scale, zero]
    if block_size or not all(isinstance(x, Weight) for x in (codes, *factors)):
        return plain(ctx, job, codes, *factors)
    by_output = axis % codes.ndim == (0 if job.layer.transposed else 1)
    shapes = [(), (1,), *[(job.layer.outputs,)] * by_output]
    has_usual_types = scale.dtype == np.float32 and (zero is None or zero.dtype == codes.dtype)
    if not has_usual_types or any(x.shape not in shapes for x in factors):
        return plain(ctx, job, codes, *factors)
    return natively(ctx, NATIVE_INTEGERS, job, codes, *factors, plain=plain)
