"""Dense layers and convolutions of floats on the native kernels, and their derivatives."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels.epilogue import Epilogue
from onnx2jax.kernels.kernel import Kernel
from onnx2jax.kernels.kinks import straight_through
from onnx2jax.kernels.native.activations import Activation
from onnx2jax.kernels.native.layers import Layer
from onnx2jax.kernels.table import NATIVE_ACTIVATION, NATIVE_POSITIVE
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.detaching import Twin, Work
from onnx2jax.ops.dispatch import is_at_hand
from onnx2jax.ops.native import native_kernel, natively


def run_layer(
    ctx: Context,
    layer: Layer,
    w: Tensor,
    *,
    table: Sequence[Kernel[Layer]],
    plain: Twin,
    back: Twin,
) -> jax.Array:
    """`back(ctx, layer, w, cotangent)` is the transpose of the product, by further layers."""
    layer = replace(layer, packs_in_call=False)
    kernel = native_kernel(ctx, table, layer, [w]) if isinstance(w, Weight) else None
    if not (kernel and is_at_hand(ctx, kernel, layer, [w])):
        layer = replace(layer, packs_in_call=True)
        is_lost = isinstance(w, Weight) and not ctx.supply.can_give(w)
        if is_lost or not native_kernel(ctx, table, layer, ()):
            return plain(ctx, layer, w)
        w = ctx.array(w)
    if layer.epilogue.is_empty and not layer.extent:
        transpose = partial(_transposed, back, layer.x.shape)
        return natively(ctx, table, layer, w, plain=plain, transpose=transpose)
    again = partial(run_layer, table=table, plain=plain, back=back)
    return natively(ctx, table, layer, w, plain=plain, smooth=partial(_in_steps, again))


def _transposed(
    back: Twin, shape: tuple[int, ...], ctx: Context, layer: Layer, w: Tensor
) -> jax.Array:
    return back(ctx, replace(layer, x=jax.ShapeDtypeStruct(shape, layer.x.dtype)), w, layer.x)  # type: ignore[arg-type]


def _in_steps(run: Twin, moving: Work, fixed: Work) -> jax.Array:
    """The bare product, which is linear, and then the epilogue.

    The values come from a layer that takes along as many steps as the derivatives allow.
    """

    def with_epilogue(work: Work, epilogue: Epilogue) -> jax.Array:
        layer: Layer = work.job
        # Results beyond an extent may be NaN, which would reach the weight's gradient.
        x = layer.extent.cleared(layer.x) if layer.extent and layer.window else layer.x
        return run(work.ctx, replace(layer, x=x, epilogue=epilogue, extent=None), *work.weights)

    epilogue: Epilogue = moving.job.epilogue
    linear, rest = epilogue.split()
    sums = linear(with_epilogue(moving, Epilogue()))
    if [step.rectifies for step in rest.steps] == [True]:
        y = with_epilogue(fixed, fixed.job.epilogue)
        is_positive = natively(
            fixed.ctx, NATIVE_POSITIVE, lax.stop_gradient(y), plain=lambda _, y: y > 0
        )
        return straight_through(jnp.where(is_positive, sums, 0), y)
    y = straight_through(sums, with_epilogue(fixed, fixed.job.epilogue.split()[0]))
    for step in rest.steps:
        if step.apply is None:
            y = replace(rest, steps=(step,))(y)
        else:
            y = natively(moving.ctx, NATIVE_ACTIVATION, Activation(y, step), plain=_activated)
    return y


def _activated(ctx: Context, job: Activation) -> jax.Array:
    return Epilogue(steps=(job.step,))(job.x)
