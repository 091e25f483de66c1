"""Roots, exponentials and trigonometry: each is one JAX function of one tensor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.lowering import lowering
from onnx2jax.support import compat


def _unary(op_type: str, function: Callable[[jax.Array], jax.Array], since: int = 1) -> None:
    @lowering(op_type, since=since, elementwise=True)
    def apply(x: jax.Array) -> jax.Array:
        return function(x)


_unary("Reciprocal", jnp.reciprocal)
_unary("Sqrt", jnp.sqrt)
_unary("Exp", jnp.exp)
_unary("Expm1", jnp.expm1, since=29)
_unary("Log", jnp.log)
_unary("Log1p", jnp.log1p, since=29)
_unary("Tanh", jnp.tanh)
_unary("Sin", jnp.sin, since=7)
_unary("Cos", jnp.cos, since=7)
_unary("Tan", jnp.tan, since=7)
_unary("Asin", jnp.arcsin, since=7)
_unary("Acos", jnp.arccos, since=7)
_unary("Atan", jnp.arctan, since=7)
_unary("Sinh", jnp.sinh, since=9)
_unary("Cosh", jnp.cosh, since=9)
_unary("Asinh", jnp.arcsinh, since=9)
_unary("Acosh", jnp.arccosh, since=9)
_unary("Atanh", jnp.arctanh, since=9)


@lowering("Erf", since=9, elementwise=True)
def erf(x: jax.Array) -> jax.Array:
    # Before opset 13, integers were allowed.
    return compat.erf(x if dtypes.is_float(x.dtype) else x.astype(jnp.float32)).astype(x.dtype)
