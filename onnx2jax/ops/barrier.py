"""Keeping XLA from fusing across a value."""

from jax import lax

from onnx2jax.lowering import INTERNAL, Context, Tensor, is_known, lowering


@lowering("Barrier", domain=INTERNAL, elementwise=True, folds=True)
def barrier(ctx: Context, x: Tensor, *, cpu_only: bool) -> Tensor:
    if is_known(x):
        return x
    if cpu_only:
        return ctx.by_platform(cpu=lambda: lax.optimization_barrier(x), other=lambda: x)
    return lax.optimization_barrier(x)
