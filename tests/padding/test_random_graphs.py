"""Random graphs, in which each step meets the padding that the ones before it have left."""

import random

import pytest

from tests.padding.building import Example, f32, k, m, n, op
from tests.padding.comparing import SIZES, Comparison


def size(x, axis):
    return op.Gather(op.Shape(x), axis)


def like(x, other):
    """`x`, resized to the shape of `other`."""
    return op.Resize(x, None, None, op.Shape(other), mode="linear")


def attention(x, other):
    keys = op.Reshape(other, [0, 2, -1])
    queries = op.Transpose(op.Reshape(x, [0, 2, -1]), perm=[0, 2, 1])
    y = op.MatMul(op.Softmax(op.MatMul(queries, keys)), op.Transpose(keys, perm=[0, 2, 1]))
    return op.Reshape(op.Transpose(y, perm=[0, 2, 1]), op.Shape(x))


def recurrence(x, other):
    steps = op.Transpose(op.ReduceMax(x, [3], keepdims=0), perm=[2, 0, 1])
    y = op.GRU(steps, f32[2, 6, 2], f32[2, 6, 2], hidden_size=2, direction="bidirectional")
    return op.Transpose(y, perm=[2, 3, 0, 1])


#: From the last value and an earlier one, which are both (n, 2, height, width), to another such.
STEPS = [
    lambda x, other: op.Conv(x, f32[2, 2, 3, 3], f32[2], pads=[1, 1, 1, 1]),
    lambda x, other: op.Conv(x, f32[2, 1, 2, 3], group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
    lambda x, other: op.Relu(op.Conv(x, f32[2, 2, 1, 1]) + like(other, x)),
    lambda x, other: op.ConvTranspose(x, f32[2, 2, 2, 1], strides=[2, 1]),
    lambda x, other: op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    lambda x, other: op.AveragePool(x, kernel_shape=[1, 3], pads=[0, 1, 0, 1]),
    lambda x, other: x * op.Sigmoid(op.GlobalAveragePool(other)),
    lambda x, other: op.InstanceNormalization(x, f32[2], f32[2], epsilon=0.1),
    lambda x, other: x - op.ReduceMax(x, [0, 2]),
    lambda x, other: op.Softmax(x, axis=2),
    lambda x, other: op.CumSum(x, 3, reverse=1),
    lambda x, other: op.TopK(x, [(size(x, 3) + 1) / 2]).outputs(2)[0],
    lambda x, other: op.Transpose(x, perm=[0, 1, 3, 2]),
    lambda x, other: op.Reshape(x, [n, 2, size(x, 3), -1]),
    lambda x, other: op.Reshape(x, [0, 0, 1, -1]),
    lambda x, other: op.Concat(x, op.Slice(x, [-1], [-99], [2], [-2]), axis=2),
    lambda x, other: op.Slice(x, [size(x, 3) / 3], [size(other, 2) + size(x, 3) / 2], [3]),
    lambda x, other: op.Pad(x, [0, op.Mod(-size(x, 2), 4)], None, [2], mode="edge"),
    lambda x, other: op.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], 1.0),
    lambda x, other: op.Tile(x, [1, 1, 1, 2]),
    lambda x, other: op.Gather(x, op.Range(size(x, 2) - 1, -1, -2), axis=2),
    lambda x, other: op.Resize(x, None, [1.0, 1, 1.5, 1]),
    lambda x, other: op.MatMul(x, op.Transpose(op.Tanh(x), perm=[0, 1, 3, 2])),
    lambda x, other: op.Trilu(x, n - 2) + op.Cast(op.Range(0, size(x, 3), 1), to=1),
    attention,
    recurrence,
]


def random_graph(seed):
    rng, values = random.Random(seed), [f32[n, 2, m, k]]
    for step in rng.choices(STEPS, k=5):
        values.append(step(values[-1], rng.choice(values)))
    return Example(values[-1], op.Shape(values[-1]), rng.choice(values[1:-1]), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_padded_program_gives_the_exact_results_whichever_call_came_first(seed):
    first = SIZES[seed % 4]
    assert Comparison(random_graph(seed)).check([first, *SIZES[:4]]) > 4
