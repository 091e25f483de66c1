"""Hypothesis helpers for operator tests, and variants of a case that take other code paths."""

import jax
import numpy as np
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tests.kit import assert_matches, check, expected, load, rand, run_reference


class Draw:
    """Short names for interactive draws."""

    def __init__(self, data):
        self._draw = data.draw

    def one(self, *choices):
        return self._draw(st.sampled_from(choices))

    def flag(self):
        return self.one(0, 1)

    def int(self, low, high):
        return self._draw(st.integers(low, high))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def shape(self, min_rank=0, max_rank=4, *, empty=True):
        sizes = (3, 2, 1, 4, 5, 3, 2, 0) if empty else (3, 2, 1, 4, 5)
        return [self.one(*sizes) for _ in range(self.int(min_rank, max_rank))]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, at_least=0):
        """Distinct axes in any order, some of them negative."""
        order = self._draw(st.permutations(range(rank)))
        return [axis - rank * self.flag() for axis in order[: self.int(at_least, rank)]]


draws = st.builds(Draw, st.data())


def values(shape, dtype="float32", seed=0):
    """Floats in [-1, 1), small integers, booleans or strings."""
    x, kind = rand(*shape, seed=seed), np.dtype(dtype).kind
    if kind == "O":
        return np.array(x.astype(str), object)
    return np.asarray({"f": x, "b": x > 0, "i": x * 9, "u": abs(x) * 9}[kind]).astype(dtype)


def channels_last(case, wanted=True):
    """Pass the first input through a pool that changes nothing but how it is stored."""
    name, x = next(iter(case.feeds.items()))
    if wanted and x.ndim >= 3 and x.size and x.dtype == np.float32:
        graph = case.model.graph
        for node in graph.node:
            node.input[:] = ["pooled" if read == name else read for read in node.input]
        pool = helper.make_node("MaxPool", [name], ["pooled"], kernel_shape=[1] * (x.ndim - 2))
        graph.node.insert(0, pool)
    return case


def constant(case, wanted=True):
    """Make every input an initializer, so that the node is folded or hoisted."""
    if wanted:
        graph = case.model.graph
        graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in case.feeds.items())
        del graph.input[:]
        case.feeds = {}
    return case


def check_any_way(draw, case):
    """Check a case on plain, channels-last or constant inputs."""
    case = draw.one(lambda case: case, channels_last, constant)(case)
    try:
        case.oracle = expected(case)
    except NoKernel:
        case.oracle = run_reference(case)
    check(case)


def check_transformed(case):
    """With x64 off, the first output is right under jit and vmap, and its gradient is too."""
    model, (name, x) = load(case), next(iter(case.feeds.items()))

    def first(x):
        return next(iter(model({**case.feeds, name: x}).values()))

    want = expected(case)[0]
    weights, direction, step = rand(*want.shape, seed=1), rand(*x.shape, seed=2), 1e-3
    y, above, below = jax.jit(jax.vmap(first))(
        np.stack([x, x + step * direction, x - step * direction])
    )
    assert_matches(case, y, want)
    gradient = jax.jit(jax.grad(lambda x: (first(x) * weights).sum()))(x)
    slope = ((np.asarray(above) - np.asarray(below)) * weights).sum() / (2 * step)
    np.testing.assert_allclose((np.asarray(gradient) * direction).sum(), slope, 2e-2, 5e-3)
