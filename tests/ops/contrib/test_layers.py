"""The float com.microsoft operators other than attention, against onnxruntime."""

import numpy as np
import pytest

import onnx2jax
from tests.kit import check, expected, i32, i64, node, rand

CLOSE = {"atol": 1e-5}


def contrib(op_type, feeds, consts=None, **options):
    return node(f"com.microsoft.{op_type}", feeds, consts, **{"case": CLOSE, **options})


@pytest.mark.parametrize(
    ("op_type", "biased", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, biased, attributes):
    check(
        contrib(op_type, {"x": 4 * rand(2, 3, 5)}, {"b": rand(5)} if biased else {}, **attributes)
    )


@pytest.mark.parametrize(
    ("activation", "params", "residual"),
    [
        (None, None, True),
        ("Relu", None, True),
        ("Tanh", None, False),
        ("Sigmoid", None, False),
        ("LeakyRelu", [0.3], False),
        ("Clip", [-0.5, 0.25], True),
        ("HardSigmoid", [0.3, 0.4], False),
    ],
)
def test_fused_conv(activation, params, residual):
    feeds = {"x": rand(2, 4, 6, 5), **({"z": rand(2, 6, 3, 5)} if residual else {})}
    case = contrib(
        "FusedConv",
        feeds,
        {"w": rand(6, 2, 3, 3), "b": rand(6)},
        inputs="x, w, b, z" if residual else "x, w, b",
        activation=activation,
        activation_params=params,
        group=2,
        pads=[1, 1, 1, 1],
        strides=[2, 1],
    )
    check(case)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *(
            (name, {"alpha": 0.3, "beta": 0.6})
            for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
        ),
        ("Selu", {"alpha": 1.5, "gamma": 1.1}),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    attributes |= {"alpha": 2.0, "beta": 0.5, "transA": 1, "transB": 1}
    consts = {"b": rand(5, 4), "c": rand(5)}
    check(contrib("FusedGemm", {"a": rand(4, 3)}, consts, activation=activation, **attributes))


@pytest.mark.parametrize(
    ("activation", "message"), [("Cube", "must be one of"), ("LeakyRelu", "lacks a parameter")]
)
def test_fused_gemm_refuses_what_it_cannot_apply(activation, message):
    case = contrib("FusedGemm", {"a": rand(3, 4)}, {"b": rand(4, 5)}, activation=activation)
    with pytest.raises(onnx2jax.OperatorError, match=message):
        onnx2jax.load(case.model)(case.feeds)


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.5}),
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1}),
        ((4,), (5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (2, 6, 4, 5), {"transBatchA": 1}),
        ((4, 2, 3), (5, 2, 4), {"transA": 1, "transBatchA": 1, "transB": 1, "transBatchB": 1}),
    ],
)
def test_fused_mat_mul(a, b, attributes):
    check(contrib("FusedMatMul", {"a": rand(*a)}, {"b": rand(*b)}, **attributes))


@pytest.mark.parametrize(("axis", "scale"), [(None, (6,)), (1, (3, 6))])
def test_simplified_layer_normalization(axis, scale):
    feeds, consts = {"x": rand(2, 3, 6)}, {"scale": rand(*scale)}
    check(node("SimplifiedLayerNormalization", feeds, consts, axis=axis, outputs="y, inverse"))


@pytest.mark.parametrize(
    ("op_type", "weights", "skip"),
    [
        ("SkipLayerNormalization", 1, (3, 6)),
        ("SkipLayerNormalization", 3, (2, 3, 6)),
        ("SkipSimplifiedLayerNormalization", 1, (2, 3, 6)),
        ("SkipSimplifiedLayerNormalization", 2, (1, 3, 6)),
    ],
)
def test_skip_normalizations(op_type, weights, skip):
    feeds = {"x": rand(2, 3, 6), "skip": rand(*skip, seed=1)}
    consts = {f"w{index}": rand(6, seed=index) for index in range(weights)}
    epsilon = 0.1 if weights > 1 else None
    check(contrib(op_type, feeds, consts, epsilon=epsilon, outputs="y, mean, inverse, total"))


def test_skip_normalization_of_half_precision_does_not_overflow():
    feeds = {name: 300 * rand(1, 2, 8, seed=ord(name), dtype="float16") for name in "xs"}
    consts = {"gamma": rand(8, dtype="float16")}
    options = {"outputs": "float16[1,2,8] y", "case": {"atol": 2e-3}}
    check(contrib("SkipSimplifiedLayerNormalization", feeds, consts, **options))


@pytest.mark.parametrize(
    "inputs",
    [
        'ids, "", words, places, "", gamma, beta',
        "ids, kinds, words, places, segments, gamma, beta, mask",
        "ids, kinds, words, places, segments, gamma, beta, mask, positions",
        'ids, "", words, places, "", gamma, beta, "", shared',
    ],
)
def test_embed_layer_normalization(inputs):
    feeds = {
        "ids": i32([[1, 8, 3], [0, 2, 2]]),
        "kinds": i32([[0, 0, 1], [1, 0, 1]]),
        "mask": i32([[1, 1, 1], [1, 1, 0]]),
        "positions": i32([[4, 0, 1], [2, 3, 4]]),
        "shared": i32([[3, 1, 2]]),
    }
    consts = {"words": rand(9, 4), "places": rand(5, 4), "segments": rand(2, 4)}
    consts |= {"gamma": rand(4), "beta": rand(4, seed=1)}
    outputs = "y, int32[2] lengths, total"
    check(contrib("EmbedLayerNormalization", feeds, consts, inputs=inputs, outputs=outputs))


@pytest.mark.parametrize(("channels_last", "activation"), [(0, 0), (1, 1)])
def test_group_norm_is_the_standard_operator_then_silu(channels_last, activation):
    x, consts = rand(2, 6, 3, 4), {"gamma": rand(6), "beta": rand(6, seed=1)}
    [y] = expected(node("GroupNormalization", {"x": x}, consts, num_groups=3, epsilon=0.01))
    y = y / (1 + np.exp(-y)) if activation else y
    x, y = (np.moveaxis(array, 1, -1) if channels_last else array for array in (x, y))
    attributes = {"groups": 3, "activation": activation, "channels_last": channels_last}
    case = {**CLOSE, "oracle": [y]}
    check(contrib("GroupNorm", {"x": x}, consts, epsilon=0.01, case=case, **attributes))


@pytest.mark.parametrize(
    ("shape", "positions", "half", "attributes"),
    [
        ((2, 3, 16), [[0, 1, 2], [5, 3, 9]], 4, {}),
        ((2, 3, 16), [4], 4, {"scale": 2.0}),
        ((2, 2, 3, 8), [[0, 1, 2], [5, 3, 9]], 4, {"interleaved": 1}),
        ((2, 3, 16), [2], 2, {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1}),
        ((2, 2, 3, 8), [2], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, positions, half, attributes):
    feeds = {"x": rand(*shape), "positions": i64(positions)}
    consts = {"cos": rand(10, half), "sin": rand(10, half, seed=1)}
    check(contrib("RotaryEmbedding", feeds, consts, **attributes))
