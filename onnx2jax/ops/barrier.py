"""Keeping XLA from fusing across a value."""

from jax import lax

from onnx2jax.lowering import INTERNAL, Tensor, is_known, lowering


@lowering("Barrier", domain=INTERNAL, elementwise=True, folds=True)
def barrier(x: Tensor) -> Tensor:
    return x if is_known(x) else lax.optimization_barrier(x)
