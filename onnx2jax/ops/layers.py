"""Dense layers and convolutions of floats, and their derivatives."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.kernels.epilogue import Activation, Epilogue
from onnx2jax.kernels.kernel import Table
from onnx2jax.kernels.layer import Layer
from onnx2jax.kernels.subgradients import straight_through
from onnx2jax.kernels.table import ACTIVATION, POSITIVE
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.ops.deferring import Arguments, Twin
from onnx2jax.ops.dispatch import is_prepacked, library_kernel, run_job, run_plain
from onnx2jax.sizes import symbolic

Job = TypeVar("Job", bound=Layer)


def run_layer(ctx: Context, layer: Job, w: Tensor, *, table: Table[Job], back: Twin) -> jax.Array:
    """`back(ctx, layer, w, cotangent)` is the transpose of the product, by further layers."""
    layer, plain = replace(layer, packs_in_call=False), partial(run_plain_layer, table)
    kernel = library_kernel(ctx, table, layer, w) if isinstance(w, Weight) else None
    if not (kernel and is_prepacked(ctx, kernel, layer, [w])):
        layer = replace(layer, packs_in_call=True)
        is_lost = isinstance(w, Weight) and not ctx.supply.can_give(w)
        if is_lost or not library_kernel(ctx, table, layer):
            return plain(ctx, layer, w)
        w = ctx.array(w)
    if layer.epilogue.is_empty and not layer.extent:
        transpose = partial(_transposed, back, layer.x.shape)
        return run_job(ctx, table, layer, w, plain=plain, transpose=transpose)
    again = partial(run_layer, table=table, back=back)
    return run_job(ctx, table, layer, w, plain=plain, smooth=partial(_in_steps, again))


def run_plain_layer(table: Table[Job], ctx: Context, layer: Job, w: Tensor) -> jax.Array:
    """A plain kernel's product, with the parts of the layer that only native kernels do."""
    job = replace(_cleared(layer), packs_in_call=not isinstance(w, Weight))
    y = run_plain(table, ctx, job, w)
    return layer.epilogue(symbolic.with_simplified_shape(y) if layer.window else y)


def _cleared(layer: Job) -> Job:
    """Without an extent. A window then meets zeros where the input was padded."""
    x = layer.extent.cleared(layer.x) if layer.extent and layer.window else layer.x
    return replace(layer, x=x, extent=None)


def _transposed(
    back: Twin, shape: tuple[int, ...], ctx: Context, layer: Layer, w: Tensor
) -> jax.Array:
    return back(ctx, replace(layer, x=jax.ShapeDtypeStruct(shape, layer.x.dtype)), w, layer.x)  # type: ignore[arg-type]


def _in_steps(run: Twin, moving: Arguments, fixed: Arguments) -> jax.Array:
    """The bare product, which is linear, and then the epilogue.

    The values come from a layer that takes along as many steps as the derivatives allow.
    """

    def with_epilogue(given: Arguments, epilogue: Epilogue) -> jax.Array:
        # Results beyond an extent may be NaN, which would reach the weight's gradient.
        return run(given.ctx, replace(_cleared(given.job), epilogue=epilogue), *given.weights)

    epilogue: Epilogue = moving.job.epilogue
    linear, rest = epilogue.split()
    sums = linear(with_epilogue(moving, Epilogue()))
    if [step.rectifies for step in rest.steps] == [True]:
        y = with_epilogue(fixed, fixed.job.epilogue)
        is_positive = run_job(fixed.ctx, POSITIVE, lax.stop_gradient(y))
        return straight_through(jnp.where(is_positive, sums, 0), y)
    y = straight_through(sums, with_epilogue(fixed, fixed.job.epilogue.split()[0]))
    for step in rest.steps:
        if step.apply is None:
            y = replace(rest, steps=(step,))(y)
        else:
            y = run_job(moving.ctx, ACTIVATION, Activation(y, step))
    return y
