"""One step of an optimiser. Inputs and outputs list one role for all tensors, then the next."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from onnx2jax.lowering import lowering
from onnx2jax.ops.attributes import require_one_of

TRAINING = "ai.onnx.preview.training"

Tensors = tuple[jax.Array, ...]


@lowering("Adagrad", domain=TRAINING)
def adagrad(
    rate: jax.Array,
    count: jax.Array,
    *tensors: jax.Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Tensors:
    rate = rate / (1 + count.astype(rate.dtype) * decay_factor)

    def update(x: jax.Array, gradient: jax.Array, squares: jax.Array) -> Tensors:
        gradient += norm_coefficient * x
        squares += gradient**2
        return x - rate * gradient / (jnp.sqrt(squares) + epsilon), squares

    return _each(update, tensors, roles=3)


@lowering("Adam", domain=TRAINING)
def adam(
    rate: jax.Array,
    count: jax.Array,
    *tensors: jax.Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Tensors:
    steps = jnp.maximum(count, 1).astype(rate.dtype)
    rate = jnp.where(count > 0, rate * jnp.sqrt(1 - beta**steps) / (1 - alpha**steps), rate)

    def update(x: jax.Array, gradient: jax.Array, mean: jax.Array, squares: jax.Array) -> Tensors:
        gradient += norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient**2
        x -= rate * mean / (jnp.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _each(update, tensors, roles=4)


@lowering("Momentum", domain=TRAINING)
def momentum(
    rate: jax.Array,
    count: jax.Array,
    *tensors: jax.Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> Tensors:
    require_one_of("mode", mode, ("standard", "nesterov"))

    def update(x: jax.Array, gradient: jax.Array, velocity: jax.Array) -> Tensors:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + jnp.where(count > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - rate * direction, velocity

    return _each(update, tensors, roles=3)


def _each(update: Callable[..., Tensors], tensors: Sequence[jax.Array], roles: int) -> Tensors:
    count, extra = divmod(len(tensors), roles)
    if extra:
        raise ValueError(f"it needs {roles} inputs for each tensor, but has {len(tensors)} in all")
    results = [
        [y.astype(tensors[i].dtype) for y in update(*tensors[i::count])] for i in range(count)
    ]
    return tuple(y for role in zip(*results, strict=True) for y in role)
