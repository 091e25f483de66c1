"""Formulas are simplified by samples, so it is the guards that must keep them right."""

import operator

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax.padding import Formulas
from onnx2jax.sizes.expressions import Size, capacity, larger, same, smaller
from onnx2jax.sizes.sampled import SampledEnv

OPERATIONS = [operator.add, operator.sub, operator.mul, larger, smaller, operator.eq, operator.lt]
OPERATIONS += [lambda a, b: a // larger(b, 1), lambda a, b: a % larger(b, 1)]
STEPS = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=8
)


def solver(env, sizes):
    shapes = {"y": tuple(map(env.place, sizes))}
    constants = [None if isinstance(x, Size) else x for x in env.places]
    formulas = Formulas(constants, env.host_equations(), [], 0, 0, shapes, {}, {})
    return lambda *symbols: (found := formulas.evaluate(symbols)) and found.shapes["y"]


def computed(steps, a, b):
    values = [a, b, 1, 3, 32, 4999]
    for operation, left, right in steps:
        values.append(operation(values[left % len(values)], values[right % len(values)]) * 1)
    return values[6:]


@given(STEPS, st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 40)), min_size=5))
def test_a_call_gets_the_true_sizes_or_is_turned_away(steps, calls):
    env = SampledEnv(jnp.zeros(8, np.int32))
    solve = solver(env, computed(steps, *map(env.symbol, calls[0], (5000, 40))))
    assert solve(*calls[0]) == tuple(computed(steps, *calls[0]))
    for call in calls:
        assert solve(*call) in (None, tuple(computed(steps, *call)))


def test_a_size_that_no_sample_tried_is_turned_away():
    env = SampledEnv()
    n = env.symbol(10, 10**6)
    assert (n == 777_777) is False
    solve = solver(env, [n])
    assert (solve(777_776), solve(777_777)) == ((777_776,), None)


def test_axes_that_must_be_equal_keep_their_whole_range():
    env = SampledEnv()
    total, past, new = map(env.symbol, (30, 20, 10), (500, 400, 100))
    same(total, past + new)
    assert capacity(3 * total) == 1500
    solve = solver(env, [2 * total])
    assert (solve(499, 399, 100), solve(499, 399, 99)) == ((998,), None)


def test_multiples_of_a_stride_keep_their_whole_range():
    env = SampledEnv()
    sides = [*map(env.symbol, (64, 96), (700, 500))]
    for side in sides:
        same(side, side // 32 * 32)
    assert capacity(sides[0] * sides[1]) == 672 * 480
