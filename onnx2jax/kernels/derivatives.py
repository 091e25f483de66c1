"""Giving a way to convolve the gradients of another, since JAX's own for it may be slow.

A gradient is the transpose of a derivative. Each slice that a kernel reads becomes a padded copy
there, and each factor that it broadcasts is stored at full size.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.kernels.window import Window

#: Takes the image, the packed kernel, the window and the number of groups.
Method: TypeAlias = Callable[[jax.Array, jax.Array, Window, int], jax.Array]


def differentiated(method: Method, *, by_image: Method, by_kernel: Method) -> Method:
    """All three compute the same, from one packing. Forward mode takes `method` itself."""
    function = jax.custom_jvp(method, nondiff_argnums=(2, 3))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(
        window: Window, groups: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (dx, dkernel) = primals, tangents

        def term(to_transpose: Method, a: jax.Array, b: jax.Array) -> jax.Array:
            both = (way(a, b, window, groups) for way in (function, to_transpose))
            y: jax.Array = _by_mode.bind(*both)
            return y

        x_moves, kernel_moves = (not isinstance(d, SymbolicZero) for d in tangents)
        terms = [term(by_image, dx, kernel)] if x_moves else []
        terms += [term(by_kernel, x, dkernel)] if kernel_moves else []
        return function(x, kernel, window, groups), reduce(lax.add, terms)

    return function


def _batched(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, int]:
    return _by_mode.bind(*(jax.numpy.moveaxis(*x, 0) for x in zip(operands, axes, strict=True))), 0


# Its operands are one tangent, computed twice. It gives the first, and transposes into the second.
_by_mode = Primitive("by_mode")
_by_mode.def_impl(lambda forward, reverse: forward)
_by_mode.def_abstract_eval(lambda forward, reverse: forward)
mlir.register_lowering(_by_mode, lambda ctx, forward, reverse: [forward])
ad.deflinear2(_by_mode, lambda cotangent, forward, reverse: [None, cotangent])
batching.primitive_batchers[_by_mode] = _batched
