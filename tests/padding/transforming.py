"""Comparing a model under a transformation with its direct calls, at many counts."""

import numpy as np

import onnx2jax
from tests.padding.building import Expression, bools, f32, op
from tests.padding.comparing import Comparison

ROWS = 6
DATA, FLAGS, OTHER_FLAGS = f32[ROWS, 4].fed(), bools[ROWS].fed(), bools[ROWS].fed()
#: How many of each set of flags are true.
COUNTS = [(3, 3), (0, 0), (1, 4), (6, 1), (0, 1), (1, 0), (2, 5), (6, 6), (1, 1), (4, 0)]


def size(x, axis=0):
    return op.Gather(op.Shape(x), axis)


def summary(x: Expression):
    """Outputs of fixed shapes, which change with the shape of `x` and with any element or place."""
    flat = op.Reshape(op.Cast(x, to=1), [op.Size(x)], allowzero=1)
    places = op.Cast(op.Range(0, op.Size(x), 1), to=1)
    return [op.Shape(x), op.ReduceSum(flat * op.Cos(places))]


def calls(both: Comparison, counts):
    """The feeds that a direct call takes, each with its outputs; and those that it refuses."""
    taken, refused = [], []
    for pair in counts:
        feeds, rng = both.feeds((*pair, 0)), np.random.default_rng(pair)
        for name, x in both.inputs.items():
            if x is FLAGS or x is OTHER_FLAGS:
                feeds[name] = rng.permutation(ROWS) < pair[x is OTHER_FLAGS]
        try:
            taken.append((feeds, both.by_onnxruntime(feeds), [*both.exact(feeds).values()]))
        except onnx2jax.OperatorError:
            refused.append(feeds)
    return taken, refused
