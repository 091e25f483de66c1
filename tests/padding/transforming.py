"""Comparing a model under a transformation with its direct calls, at many counts."""

from contextlib import suppress

import jax
import numpy as np

import onnx2jax
from tests.padding.building import Example, Expression, bools, f32, op
from tests.padding.comparing import Comparison

ROWS = 6
DATA, FLAGS, OTHER_FLAGS = f32[ROWS, 4].fed(), bools[ROWS].fed(), bools[ROWS].fed()
#: How many of each set of flags are true.
COUNTS = [(3, 3), (0, 0), (1, 4), (6, 1), (0, 1), (1, 0), (2, 5)]


def size(x, axis=0):
    return op.Gather(op.Shape(x), axis)


def summary(x: Expression):
    """Outputs of fixed shapes, which change with the shape of `x` and with any element or place."""
    flat = op.Reshape(op.Cast(x, to=1), [op.Size(x)], allowzero=1)
    places = op.Cast(op.Range(0, op.Size(x), 1), to=1)
    return [op.Shape(x), op.ReduceSum(flat * op.Cos(places))]


def feeds_with(both: Comparison, counts):
    feeds, rng = both.feeds((*counts, 0)), np.random.default_rng(counts)
    for name, x in both.inputs.items():
        if x is FLAGS or x is OTHER_FLAGS:
            feeds[name] = rng.permutation(ROWS) < counts[x is OTHER_FLAGS]
    return feeds


def check_transformed(outputs, counts=COUNTS, *, x64=True, batched=False) -> int:
    """How many of the counts a direct call takes. Under `jit` each gives the same outputs."""
    outputs = outputs if isinstance(outputs, list) else [outputs]
    both, calls = Comparison(Example(*map(summary, outputs), tolerance=1e-4)), []
    for feeds in (feeds_with(both, pair) for pair in counts):
        with suppress(onnx2jax.OperatorError):
            calls.append((feeds, [*both.exact(feeds).values()]))

    def assert_equal(got, want):
        both.assert_equal([np.asarray(y, x.dtype) for y, x in zip(got, want, strict=True)], want)

    jitted = jax.jit(lambda feeds: [*both.exact(feeds).values()])
    with jax.enable_x64(x64):
        for feeds, want in calls:
            assert_equal(jitted(feeds), want)
        if batched and calls:
            feeds, want = jax.tree.map(lambda *x: np.stack(x), *calls)
            assert_equal(jax.jit(jax.vmap(jitted))(feeds), want)
    return len(calls)
