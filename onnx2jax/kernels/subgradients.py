"""Functions with a corner, given PyTorch's slope there. JAX's own take one side, or the mean.

A custom derivative is jitted, since it is slow to trace afresh for every node.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onnx2jax import dtypes

_Pair = tuple[jax.Array, jax.Array]
_jit: Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]] = jax.jit


@jax.custom_jvp
def _magnitude(x: jax.Array) -> jax.Array:
    """The absolute value, with a slope of 0 at zero."""
    return jnp.abs(x)


_magnitude.defjvps(lambda dx, _, x: jnp.where(x > 0, dx, jnp.where(x < 0, -dx, 0)))


@jax.custom_jvp
def _at_least(x: jax.Array, low: ArrayLike) -> jax.Array:
    """The maximum. At a tie all of the gradient goes to `x`, as in `torch.clamp`."""
    return jnp.maximum(x, low)


@_at_least.defjvp
def _at_least_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    return at_least(*primals), jnp.where(primals[0] < primals[1], *tangents[::-1])


@jax.custom_jvp
def _at_most(x: jax.Array, high: ArrayLike) -> jax.Array:
    """The minimum. At a tie all of the gradient goes to `x`, as in `torch.clamp`."""
    return jnp.minimum(x, high)


@_at_most.defjvp
def _at_most_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    return at_most(*primals), jnp.where(primals[0] > primals[1], *tangents[::-1])


def larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """The maximum. JAX's own multiplies the loser's cotangent by 0, which makes NaN of infinity."""
    y = jnp.maximum(a, b)
    return jnp.where(a > b, a, jnp.where(a < b, b, y)) if dtypes.is_float(y.dtype) else y


def smaller(a: jax.Array, b: jax.Array) -> jax.Array:
    y = jnp.minimum(a, b)
    return jnp.where(a < b, a, jnp.where(a > b, b, y)) if dtypes.is_float(y.dtype) else y


def clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    """`x` within the bounds, with a slope of 1 at them."""
    return at_most(at_least(x, jnp.asarray(low, x.dtype)), jnp.asarray(high, x.dtype))


@jax.custom_jvp
def _saturate(x: jax.Array) -> jax.Array:
    """`x` within 0 and 1, with a slope of 0 at them, as in PyTorch's hard activations."""
    return jnp.clip(x, 0, 1)


_saturate.defjvps(lambda dx, _, x: jnp.where((x > 0) & (x < 1), dx, 0))


@jax.custom_jvp
def _rectify(x: jax.Array) -> jax.Array:
    """Relu. Its slope comes from its result, which the next layer's gradient keeps anyway."""
    return jnp.maximum(x, 0)


@_rectify.defjvp
def _rectify_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> _Pair:
    # Without the barrier, XLA keeps the input too, and computes the result again from it.
    y = jax.lax.optimization_barrier(rectify(*primals))
    return y, jnp.where(y > 0, tangents[0], 0)


magnitude, at_least, at_most, saturate = map(_jit, (_magnitude, _at_least, _at_most, _saturate))
rectify = _jit(_rectify)


def straight_through(smooth: ArrayLike, value: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `smooth`, which XLA drops unless they are asked for."""
    y: jax.Array = _second(smooth, value)
    return y


@jax.custom_jvp
def _second(smooth: jax.Array, value: jax.Array) -> jax.Array:
    return value


@_second.defjvp
def _(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[0]
