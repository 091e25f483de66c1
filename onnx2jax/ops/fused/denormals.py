"""Arithmetic that keeps denormal numbers, which XLA would take for 0."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels import denormals
from onnx2jax.lowering import INTERNAL, lowering
from onnx2jax.ops.math import arithmetic
from onnx2jax.ops.tensor.cast import convert

_divide = partial(denormals.divide, arithmetic.div)
#: The operators whose results differ by much between a denormal and 0.
GUARDED: dict[str, Callable[..., jax.Array]] = {
    "Log": denormals.log,
    "Sqrt": denormals.sqrt,
    "Pow": partial(denormals.power, arithmetic.raised),
    "Div": _divide,
    "Reciprocal": lambda x: _divide(jnp.ones_like(x), x),
    "Equal": partial(denormals.compare, jnp.equal),
    "Less": partial(denormals.compare, jnp.less),
    "LessOrEqual": partial(denormals.compare, jnp.less_equal),
    "Greater": partial(denormals.compare, jnp.greater),
    "GreaterOrEqual": partial(denormals.compare, jnp.greater_equal),
}
ON_DENORMALS = GUARDED | {"Mul": denormals.multiply}


@lowering("ScaleUp", domain=INTERNAL, elementwise=True)
def scale_up(x: jax.Array) -> jax.Array:
    return denormals.scaled_up(x)


@lowering("ScaleDown", domain=INTERNAL, elementwise=True)
def scale_down(scaled: jax.Array, flushed: jax.Array) -> jax.Array:
    """Both are one node's result. The scaled one may have overflowed."""
    return denormals.scaled_down(scaled, abs(scaled) < 1, flushed)


@lowering("OnDenormals", domain=INTERNAL, elementwise=True)
def on_denormals(*operands: jax.Array, operator: str) -> jax.Array:
    return ON_DENORMALS[operator](*operands)


@lowering("CastDenormals", domain=INTERNAL, elementwise=True)
def cast_denormals(x: jax.Array, *, to: int) -> jax.Array:
    return denormals.cast(x, jnp.asarray(convert(x, dtypes.from_onnx(to))))
