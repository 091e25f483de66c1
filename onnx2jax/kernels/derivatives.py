"""Giving a way to convolve the derivatives of another, since JAX's own for it may be slow.

A gradient is the transpose of a derivative. Each slice that a kernel reads becomes a padded copy
there, and each factor that it broadcasts is stored at full size.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeAlias

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from onnx2jax.kernels.window import Window

#: Takes the image, the packed kernel, the window and the number of groups.
Method: TypeAlias = Callable[[jax.Array, jax.Array, Window, int], jax.Array]


def differentiated(method: Method, *, by_image: Method, by_kernel: Method) -> Method:
    """All three compute the same, from one packing."""
    function = jax.custom_jvp(method, nondiff_argnums=(2, 3))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(
        window: Window, groups: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (dx, dkernel) = primals, tangents
        terms = [] if isinstance(dx, SymbolicZero) else [by_image(dx, kernel, window, groups)]
        if not isinstance(dkernel, SymbolicZero):
            terms.append(by_kernel(x, dkernel, window, groups))
        return function(x, kernel, window, groups), reduce(lax.add, terms)

    return function
