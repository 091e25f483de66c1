"""A fused or quantised operator counts as the plain products that it stands for."""

import pytest

from onnx2jax.ir import Graph, Node
from onnx2jax.profiling.flops import count_flops, total_flops

# Two sequences of 5 queries attend to 5 new and 7 past keys, in 4 heads of 8 features.
X, HEADS, PAST = (2, 5, 32), (2, 4, 5, 8), (2, 4, 7, 8)
PER_KEY = 2 * (2 * 4 * 5 * 8)
PROJECTION = 2 * 5 * 32 * 96
MS, _ = "com.microsoft", None


@pytest.mark.parametrize(
    ("operator", "inputs", "outputs", "attributes", "multiplications"),
    [
        ("Attention", [HEADS] * 3, [HEADS], {}, PER_KEY * 5),
        ("Attention", [X, X, X, _, PAST, PAST], [X], {}, PER_KEY * 12),
        (f"{MS}.Attention", [X, (32, 96)], [X], {}, PROJECTION + PER_KEY * 5),
        (f"{MS}.Attention", [X, (32, 96), _, _, (2, *PAST)], [X], {}, PROJECTION + PER_KEY * 12),
        (
            f"{MS}.Attention",
            [X, (32, 96)],
            [(2, 5, 64)],
            {"qkv_hidden_sizes": (16, 16, 64)},
            PROJECTION + 2 * 5 * 80 * 5,
        ),
        (
            f"{MS}.QAttention",
            [X, (32, 96), *[_] * 6, (2, *PAST)],
            [X],
            {},
            PROJECTION + PER_KEY * 12,
        ),
        (f"{MS}.MultiHeadAttention", [X, X, X, _, _, _, PAST, PAST], [X], {}, PER_KEY * 12),
        (f"{MS}.MultiHeadAttention", [X, PAST, PAST], [X], {}, PER_KEY * 7),
        (f"{MS}.MultiHeadAttention", [(2, 5, 4, 3, 8)], [X], {}, PER_KEY * 5),
        (f"{MS}.MultiHeadAttention", [X, (2, 9, 4, 2, 8)], [X], {}, PER_KEY * 9),
        (f"{MS}.GroupQueryAttention", [(2, 5, 64)], [X, (2, 2, 12, 8)], {}, PER_KEY * 12),
        ("LinearAttention", [X, X, X], [X], {"kv_num_heads": 4}, 3 * 2 * 5 * 4 * 8 * 8),
        (f"{MS}.MatMulNBits", [X, (6, 1, 16)], [(2, 5, 6)], {}, 60 * 32),
        (f"{MS}.FusedMatMul", [(3, 2, 5)], [(2, 5, 6)], {"transA": 1, "transBatchA": 1}, 180),
        (f"{MS}.QGemm", [(3, 2)], [(2, 6)], {"transA": 1}, 36),
        (f"{MS}.DynamicQuantizeLSTM", [(5, 2, 3), (1, 3, 16), (1, 4, 16)], [()], {}, 10 * 112),
        ("QLinearConv", [(1, 3, 4), _, _, (6, 3, 2)], [(1, 6, 3)], {}, 18 * 6),
        ("Einsum", [HEADS, PAST], [()], {"equation": "...qd, ...kd -> ...qk"}, PER_KEY * 7 // 2),
        ("Einsum", [(2, 3), (3, 4), (4, 5)], [()], {"equation": "ab,bc,cd"}, 24 + 40),
        ("Einsum", [(2, 3)], [()], {"equation": "ab->ba"}, 0),
        ("ai.onnx.ml.LinearRegressor", [(5, 3)], [(5, 2)], {"coefficients": [0.0] * 6}, 30),
    ],
)
def test_counts(operator, inputs, outputs, attributes, multiplications):
    domain, _, op_type = operator.rpartition(".")
    reads = tuple("" if shape is None else f"in{index}" for index, shape in enumerate(inputs))
    writes = tuple(f"out{index}" for index in range(len(outputs)))
    node = Node(op_type, reads, writes, attributes, domain=domain, opset=27)
    shapes = dict(zip(reads + writes, inputs + outputs, strict=True))
    assert count_flops(node, shapes) == 2 * multiplications


def products(count):
    return Graph((), (Node("MatMul", ("x", "x"), ("y",)),) * count, ("y",))


@pytest.mark.parametrize(
    ("op_type", "attributes", "total"),
    [
        ("If", {"then_branch": products(1), "else_branch": products(2)}, (2 * 54, True)),
        ("Scan", {"body": products(1)}, (3 * 54, True)),
        ("Loop", {"body": products(1)}, (54, False)),
    ],
)
def test_control_flow(op_type, attributes, total):
    graph = Graph((), (Node(op_type, ("x",), ("z",), attributes, opset=17),), ("z",))
    assert total_flops(graph, dict.fromkeys("xyz", (3, 3))) == total
