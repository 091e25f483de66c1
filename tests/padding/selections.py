"""Small models in which a selection meets each family of operators."""

import random

import numpy as np

from tests.kit import I64_MAX
from tests.padding.building import f32, i64, ms, op
from tests.padding.transforming import DATA, FLAGS, OTHER_FLAGS, size

#: (n, 4) and (m, 4), where n and m depend on values.
a, b = op.Compress(DATA, FLAGS, axis=0), op.Compress(-DATA, OTHER_FLAGS, axis=0)
n, m = size(a), size(b)
tokens, others = op.Unsqueeze(a, [0]), op.Unsqueeze(b, [0])
line = op.Transpose(tokens, perm=[0, 2, 1])
images = op.Reshape(a, [0, 1, 2, 2])
labels = op.Compress(i64[6].within(0, 4).fed(), FLAGS, axis=0)
number = i64[1].within(-1, 9).fed()


def heads(x):
    return op.Transpose(op.Reshape(x, [0, 0, 2, 2]), perm=[0, 2, 1, 3])


def attention(q, k, change=lambda scores: scores):
    scores = op.MatMul(heads(q), op.Transpose(heads(k), perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(change(scores * 0.5)), heads(k))


def real(x):
    return op.Cast(x, to=1)


def whole(x):
    return op.Cast(x, to=7)


def zeros(count):
    return op.ConstantOfShape([count])


def total(x):
    return op.ReduceSum(x, [0])


def positive(x):
    return op.Compress(x, op.Greater(op.ReduceMax(x, [1], keepdims=0), 0.2), axis=0)


BROADCASTING = {
    "two-selections": a + b,
    "twice": op.Tanh(a * b) - a + b,
    "fixed-size": a + DATA,
    "where": op.Where(op.Less(a, 0.0), b, f32[4]),
    "one-tensor-on-two-axes": op.Unsqueeze(a, [1]) * b + op.Unsqueeze(b, [1]),
    "expand": op.Expand(a, [m, 1]),
    "expand-to-a-number": op.Expand(a, [2, 3, 4]),
    "batch-of-products": op.MatMul(op.Reshape(a, [0, 2, 2]), op.Reshape(b, [0, 2, 2])),
    "residual": op.Relu(op.MatMul(a, f32[4, 4]) + f32[4] + b),
    "gemm": op.Gemm(a, f32[4, 4].fed(), b),
    "einsum": op.Einsum(a, b, equation="ij,ij->j"),
    "convolution": op.Conv(images, f32[1, 1, 1, 1]) + op.Reshape(b, [0, 1, 2, 2]),
    "one-position": op.Gather(op.Tanh(a + b), 0),
    "norm": ms.SkipLayerNormalization(tokens, tokens, f32[4]) + others,
    "bias-of-scores": attention(tokens, tokens, lambda x: x + op.ReduceSum(b, [1], keepdims=0)),
}
EMPTY = {
    "self-attention": attention(tokens, tokens),
    "cross-attention": attention(op.Unsqueeze(DATA, [0]), others),
    "hidden-keys": attention(
        tokens,
        others,
        lambda x: op.Where(op.Less(op.ReduceSum(b, [1], keepdims=0), -3.0), -np.inf, x),
    ),
    "multi-head": ms.MultiHeadAttention(tokens, others, others, num_heads=2),
    "multi-head-biased": ms.MultiHeadAttention(
        tokens, others, others, f32[12], num_heads=2, unidirectional=1
    ),
    "softmax": op.Softmax(a, axis=0) + op.LogSoftmax(a, axis=0) + op.Hardmax(a, axis=0),
    **{
        name: getattr(op, name)(a, [0])
        for name in ("ReduceMean", "ReduceMax", "ReduceProd", "ReduceLogSumExp", "ReduceL2")
    },
    "integer-mean": op.ReduceMean(labels),
    "layer-norm": op.LayerNormalization(a, f32[4], axis=0),
    "instance-norm": op.InstanceNormalization(line, f32[4], f32[4]),
    "group-norm": op.GroupNormalization(line, f32[4], f32[4], num_groups=2),
    "reshape-copies": op.Reshape(a, [0, 2, 2]),
    "reshape-by-the-count": op.Reshape(a, [n, 2, -1]),
    "reshape-moves-the-count": op.Reshape(a, [2, n, 2]),
    "reshape-copies-for-zero": op.Reshape(a, [1, n, -1]),
    "reshape-open": op.Reshape(a, [-1, 8]),
    "reshape-two-counts": op.Reshape(op.MatMul(a, op.Transpose(b)), [m, n]),
    "flatten": op.Flatten(line, axis=2),
    "product": op.MatMul(op.Transpose(a), a),
    "conv": op.Conv(line, f32[2, 4, 3], f32[2], pads=[2, 2]),
    "conv-same": op.Conv(line, f32[2, 4, 3], auto_pad="SAME_UPPER", strides=[2]),
    "conv-to-nothing": op.Conv(line, f32[2, 4, 3], pads=[1, 1]),
    "conv-of-a-batch": op.Conv(images, f32[2, 1, 2, 2]),
    "conv-transpose": op.ConvTranspose(line, f32[4, 2, 3], f32[2], strides=[2]),
    "max-pool": op.MaxPool(line, kernel_shape=[2], strides=[2]),
    "max-pool-ceil": op.MaxPool(line, kernel_shape=[3], strides=[2], ceil_mode=1),
    "average-pool": op.AveragePool(line, kernel_shape=[3], pads=[1, 1]),
    "global-pools": op.GlobalAveragePool(line) + op.GlobalMaxPool(line),
    "top-k": op.TopK(a, [op.Min(n, 2)], axis=0).outputs(2)[1],
    "arg-max": op.ArgMax(a, axis=1),
    "arg-max-along": op.ArgMax(a, axis=0, select_last_index=1),
    "concat": op.Concat(a, DATA, b, axis=0),
    "concat-across": op.Concat(a, b, axis=1),
    "slice": op.Slice(a, [1], [-1], [0]),
    "slice-backwards": op.Slice(a, [-1], [-I64_MAX], [0], [-2]),
    "split": op.Split(a, num_outputs=2).outputs(2)[1],
    "gather": op.Gather(a, op.Range(0, op.Min(n, m), 1)),
    "gather-elements": op.GatherElements(a, op.Unsqueeze(labels, [1]), axis=1),
    "pad": op.Pad(a, [1, 0, m, 0], 2.0),
    "pad-edge": op.Pad(a, [0, 1, 0, 1], mode="edge"),
    "pad-nothing": op.Pad(a, [op.Min(n, 1), 0, 0, 0], mode="edge"),
    "pad-wrap": op.Pad(a, [1, 0, 0, 0], mode="wrap"),
    "tile": op.Tile(a, [m, 1]),
    "cum-sum": op.CumSum(a, 0, reverse=1, exclusive=1),
    "steps": op.GRU(op.Unsqueeze(a, [1]), f32[1, 6, 4], f32[1, 6, 2], hidden_size=2).outputs(2)[1],
    "steps-from-a-state": op.LSTM(
        op.Unsqueeze(a, [1]), f32[1, 8, 4], f32[1, 8, 2], None, None, f32[1, 1, 2], hidden_size=2
    ).outputs(2)[1],
    "rows": op.RNN(tokens, f32[1, 2, 4], f32[1, 2, 2], hidden_size=2),
    "resize-a-batch": op.Resize(images, None, None, [n, 1, 3, 3], mode="linear"),
    "repeat": op.Resize(line, None, [1.0, 1, 2]),
    "resize-along": op.Resize(line, None, None, [1, 4, 5], mode="linear"),
    "resize-by-a-fraction": op.Resize(line, None, [1.0, 1, 1.5], mode="cubic"),
    "one-hot": op.OneHot(labels, 4, [0.0, 1.0]),
    "cross-entropy": op.SoftmaxCrossEntropyLoss(a, labels),
    "weighted-loss": op.NegativeLogLikelihoodLoss(a, labels, f32[4], ignore_index=1),
    "roi-align": op.RoiAlign(f32[1, 1, 4, 4].fed(), op.Abs(a), labels * 0),
    "trilu": op.Trilu(op.MatMul(a, op.Transpose(b))),
    "squeeze": op.Squeeze(op.NonZero(FLAGS), [0]),
}
SELECTING = {
    "unique": op.Unique(labels, sorted=0).outputs(4),
    "unique-rows": op.Unique(op.Round(op.Slice(a, [0], [2], [1])), axis=0).outputs(4),
    "unique-columns": op.Unique(op.Sign(a), axis=1).outputs(4),
    "unique-elements": op.Unique(op.Round(line * 2.0)).outputs(4),
    "unique-of-nothing": op.Unique(op.Slice(a, [n], [n]), axis=0).outputs(4),
    "known-flags": op.Compress(a, [True, False, True, True], axis=0),
    "nonzero": op.NonZero(op.Greater(a, 0.0)),
    "by-another-selection": op.Compress(
        a, op.Greater(op.ReduceSum(b, [1], keepdims=0), 0.0), axis=0
    ),
    "suppression": op.NonMaxSuppression(tokens, op.Slice(line, [0], [2], [1]), [3], [0.1]),
}
BOUNDS = {
    "falls": zeros(6 - n),
    "rises-and-falls": zeros(n * (6 - n)),
    "difference": zeros(op.Abs(n - m)),
    "remainder": zeros(op.Mod(n * 5, m + 1)),
    "root": zeros(whole(op.Ceil(op.Sqrt(real(n * m))))),
    "wraps": zeros(whole(op.Cast(n * 50, to=3)) + 200),
    "range-of-floats": op.Range(0.0, real(n + 4), 0.75),
    "fraction": op.TopK(a, [whole(real(n) * 0.7)], axis=0).outputs(2)[0],
    "arg-max": op.Range(0, op.ArgMax(op.Reshape(DATA, [-1]), keepdims=0), 1),
    "longest-row": op.Range(
        0, op.ReduceMax(op.ReduceSum(whole(op.Less(DATA, 0.0)), [1]), keepdims=0), 1
    ),
    "flags-as-floats": zeros(whole(op.ReduceSum(real(FLAGS), keepdims=0))),
    "clipped-input": op.ConstantOfShape(op.Clip(number, 1, 5)),
    "least-of-an-input": op.Range(0, op.Min(op.Squeeze(number), n), 1),
    "top-k-of-an-input": op.TopK(DATA, number, axis=0).outputs(2)[1],
    "split-by-an-input": op.Split(DATA, op.Concat(number, -number + 6, axis=0)).outputs(2)[1],
}
CONTROL = {
    "unless-empty": op.If(
        op.Equal(n, 0), then_branch=lambda: [zeros(4)], else_branch=lambda: [op.Gather(a, -1)]
    ),
    "either-selection": op.If(op.Less(n, m), then_branch=lambda: [a], else_branch=lambda: [b]),
    "selects-within": op.If(
        op.Greater(op.ReduceSum(a), 0.0),
        then_branch=lambda: [op.NonZero(op.Greater(b, 0.0))],
        else_branch=lambda: [op.Unsqueeze(labels, [0])],
    ),
    "shapes-differ": op.If(
        op.Gather(FLAGS, 0), then_branch=lambda: [DATA], else_branch=lambda: [f32[2, 3]]
    ),
    "assumes-within": op.Concat(
        op.If(op.Equal(n, 3), then_branch=lambda: [a + f32[3, 4]], else_branch=lambda: [b]),
        a,
        axis=0,
    ),
    "loop": op.Loop(
        n,
        True,
        total(b),
        body=lambda i, going, x: [going, op.Tanh(x) + op.Gather(a, i), x],
    ).outputs(2),
    "loop-over-prefixes": op.Loop(
        n, True, body=lambda i, going: [going, total(op.Slice(a, [0], [i], [0]))]
    ),
    "loop-that-stops": op.Loop(
        5, True, a, body=lambda i, going, x: [op.Less(op.ReduceSum(x), 2.0), op.Abs(x) * 2.0]
    ),
    "loop-that-grows": op.Loop(
        n,
        True,
        f32[1, 4],
        body=lambda i, going, x: [going, op.Concat(x, op.Gather(a, [i]), axis=0)],
    ),
    "loop-that-shrinks": op.Loop(
        None,
        op.Greater(n, 1),
        a,
        body=lambda i, going, x: [op.Greater(size(x), 3), op.Slice(positive(x), [1], [9])],
    ),
    "loop-that-collects-until": op.Loop(
        4, True, total(a), body=lambda i, going, x: [op.Less(op.ReduceMax(x), 2.0), x + 1.0, x]
    ).outputs(2),
    "scan": op.Scan(
        f32[4], a, num_scan_inputs=1, body=lambda state, x: [op.Tanh(state + x), state]
    ).outputs(2),
}

#: From the last value and an earlier one, which both have four columns, to another such.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: op.Where(op.Less(y, 0.1), x, -y),
    lambda x, y: op.Tanh(op.MatMul(x, f32[4, 4]) + y),
    lambda x, y: op.Expand(x, [size(y), 1]),
    lambda x, y: x - total(y) / real(op.Max(size(y), 1)),
    lambda x, y: op.Softmax(x, axis=0),
    lambda x, y: op.CumSum(x, 0),
    lambda x, y: op.Concat(x, y, axis=0),
    lambda x, y: positive(x),
    lambda x, y: op.Gather(x, op.Squeeze(op.NonZero(op.Less(op.Gather(x, 0, axis=1), 0.3)), [0])),
    lambda x, y: op.Unique(op.Sign(x - 0.1), axis=0, sorted=0),
    lambda x, y: op.Gather(
        x,
        op.Gather(
            op.NonMaxSuppression(
                op.Unsqueeze(x, [0]), op.Unsqueeze(op.Gather(x, 1, axis=1), [0, 1]), [3], [0.2]
            ),
            2,
            axis=1,
        ),
    ),
    lambda x, y: op.Slice(x, [size(y) / 2], [size(y) * 2 - 3]),
    lambda x, y: op.Slice(x, [-size(y)], [-I64_MAX], [0], [-2]),
    lambda x, y: op.Split(x, [size(x) / 3, size(x) - size(x) / 3]).outputs(2)[1],
    lambda x, y: op.Pad(x, [op.Mod(-size(x), 4), 0, op.Min(size(y), 2) - 1, 0], 0.5),
    lambda x, y: op.Tile(x, [op.Mod(size(y), 3), 1]),
    lambda x, y: op.TopK(x, [op.Min(size(x), size(y))], axis=0).outputs(2)[0],
    lambda x, y: op.Reshape(op.Transpose(x), [-1, 4]),
    lambda x, y: op.Reshape(op.Reshape(x, [2, size(x), 2]), op.Shape(x)),
    lambda x, y: op.Reshape(op.Unsqueeze(x, [1]) * op.Slice(y, [0], [2]), [-1, 4]),
    lambda x, y: op.Reshape(op.Reshape(x, [1, size(x), -1]), [-1, 4]),
    lambda x, y: op.MatMul(op.MatMul(x, op.Transpose(y)), y),
    lambda x, y: op.Reshape(attention(op.Unsqueeze(x, [0]), op.Unsqueeze(y, [0])), [-1, 4]),
    lambda x, y: op.Reshape(
        op.Conv(op.Reshape(x, [1, 1, -1, 4]), f32[1, 1, 3, 1], pads=[2, 0, 1, 0], strides=[2, 1]),
        [-1, 4],
    ),
    lambda x, y: op.ScatterND(
        DATA, op.Unsqueeze(op.Range(0, op.Min(size(x), 6), 1), [1]), op.Slice(x, [0], [6])
    ),
    lambda x, y: op.If(
        op.Less(size(x), size(y)), then_branch=lambda: [y], else_branch=lambda: [positive(x)]
    ),
    lambda x, y: op.Scan(
        total(y), x, num_scan_inputs=1, body=lambda s, row: [op.Tanh(s + row), op.Squeeze(s, [0])]
    ).outputs(2)[1],
]


def random_graph(seed, length=4):
    rng, values = random.Random(seed), [DATA, b, a]
    for step in rng.choices(STEPS, k=length):
        values.append(step(values[-1], rng.choice(values)))
    return values[-1]
