"""Mixtures of experts and the layers that carry a state, against onnxruntime."""

import numpy as np
import pytest

import onnx2jax
from tests.kit import check, i64, load, node, rand, randint
from tests.ops.contrib.test_layers import contrib

GATED = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7}


def mixture(tokens, inner=6, **attributes):
    feeds = {"x": rand(1, tokens, 8), "router": 3 * rand(tokens, 4)}
    width = 2 * inner if attributes.get("swiglu_fusion") else inner
    weights = {
        "w1": rand(4, width, 8),
        "b1": rand(4, width),
        "w2": rand(4, 8, inner),
        "b2": rand(4, 8),
    }
    return contrib("MoE", feeds, weights, **{"k": 2, "activation_type": "relu"} | attributes)


@pytest.mark.parametrize(
    ("tokens", "attributes"),
    [
        (1, {}),
        (7, {"activation_type": "gelu", "normalize_routing_weights": 1}),
        (40, {"activation_type": "silu", "k": 1}),
        (3, {"activation_type": "identity", "k": 4}),
        (9, GATED | {"activation_beta": 1.0, "swiglu_limit": 0.5}),
    ],
)
def test_mixture_of_experts(tokens, attributes):
    check(mixture(tokens, **attributes), jit=True)


def test_experts_that_tie():
    case = mixture(2, k=1)
    case.feeds["router"] = np.float32([[0, 1, 1, 0], [2, 2, 2, 2]])
    check(case)


def test_gates_in_halves_and_apart_equal_interleaved_ones():
    case = mixture(5, **GATED)
    weights = load(case).params
    want, [gate, up] = (
        load(case)(case.feeds)["y"],
        ({x: np.array(weights[x][:, i::2]) for x in ("w1", "b1")} for i in (0, 1)),
    )
    last = {name: np.array(weights[name]) for name in ("w2", "b2")}
    halves = {name: np.concatenate([gate[name], up[name]], 1) for name in gate}
    for consts, fusion in ((halves | last, 2), (gate | last | {"w3": up["w1"], "b3": up["b1"]}, 0)):
        other = contrib("MoE", case.feeds, consts, k=2, **GATED | {"swiglu_fusion": fusion})
        np.testing.assert_allclose(load(other)(case.feeds)["y"], want, atol=1e-5)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "weighted"),
    [(4, 0, False, False), (8, 0, False, True), (4, 16, False, False), (4, 16, True, False)],
)
def test_quantized_mixture_of_experts(bits, block, zeros, weighted):
    feeds, consts = {"x": rand(5, 32), "router": 3 * rand(5, 3)}, {}
    for layer, outputs in ((1, 64), (2, 32)):
        consts[f"w{layer}"] = randint(3, outputs, 4 * bits, dtype="uint8", seed=layer)
        consts[f"s{layer}"] = rand(3, outputs, *[2] * bool(block)) / 2**bits
        consts |= {f"z{layer}": randint(3, outputs, 1, dtype="uint8")} if zeros else {}
    names = "x, router, w1, s1, , w2, s2, , , , , " + ("z1, z2" if zeros else ", ")
    if weighted:
        feeds["shares"], names = np.abs(rand(5, 3, seed=1)), f"{names}, , shares"
    feeds["router"][0] = 1  # a tie
    form = {"expert_weight_bits": bits, "block_size": block or None, "k": 2} | GATED
    # Without router_weights, onnxruntime's CPU kernel normalises whatever the attribute says.
    form["normalize_routing_weights"] = int(not weighted)
    check(contrib("QMoE", feeds, consts, inputs=names.rstrip(", "), **form))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (mixture(2, use_sparse_mixer=1), "use_sparse_mixer"),
        (mixture(2, activation_type="swiglu"), "either swiglu_fusion or fc3"),
    ],
)
def test_mixtures_that_cannot_run_are_refused(case, message):
    with pytest.raises(onnx2jax.OperatorError, match=message):
        load(case)(case.feeds)


@pytest.mark.parametrize(
    ("queries", "keys", "values"), [(2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4)]
)
def test_linear_attention(queries, keys, values):
    feeds = {"q": rand(2, 5, queries * 3), "k": rand(2, 5, keys * 3, seed=1)}
    feeds |= {"v": rand(2, 5, values * 2), "past": rand(2, values, 3, 2)}
    feeds |= {"decay": -np.abs(rand(2, 5, values)), "beta": rand(2, 5, values, seed=1)}
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    check(contrib("LinearAttention", feeds, outputs="y, state", **heads))


@pytest.mark.parametrize(
    ("x", "past", "attributes"),
    [
        ((2, 4, 5), (2, 4, 2), {"activation": "silu"}),
        ((2, 4, 1), (2, 4, 4), {"dilation": 2}),
        ((2, 5, 2, 2), (2, 2, 2, 2), {"channels_last": 1}),
    ],
)
def test_causal_convolution(x, past, attributes):
    feeds, consts = {"x": rand(*x), "past": rand(*past)}, {"w": rand(4, 1, 3), "b": rand(4)}
    names = {"inputs": "x, w, b, past", "outputs": "y, state"}
    check(contrib("CausalConvWithState", feeds, consts, **names, **attributes))


def test_onnxs_own_causal_convolution():
    feeds, consts = {"x": rand(2, 3, 2), "past": rand(2, 3, 4)}, {"w": rand(3, 1, 3)}
    options = {"inputs": "x, w, , past", "outputs": "y, state", "case": {"oracle": "reference"}}
    check(node("CausalConvWithState", feeds, consts, opset=29, dilation=2, **options))


def test_gates():
    feeds = {"a": 9 * rand(2, 3, 4), "bias": rand(4), "scale": rand(4, seed=1), "b": rand(2, 3, 4)}
    check(contrib("LinearAttentionGate", feeds, outputs="decay, beta"))
    feeds = {"x": rand(2, 3, 8), "scale": rand(4), "gate": rand(2, 3, 8, seed=1)}
    for activation in ("silu", "sigmoid"):
        check(contrib("GatedRMSNorm", feeds, activation=activation, epsilon=0.1))


@pytest.mark.parametrize(
    "attributes",
    [{}, {"mrope_layout": 1, "interleaved": 1}, {"scale": 0.5, "rotary_embedding_dim": 12}],
)
def test_multimodal_rotary_embedding(attributes):
    width = 16 if "rotary_embedding_dim" in attributes else 12
    feeds = {"x": rand(2, 3, 2 * width), "ids": i64(np.abs(9 * rand(3, 2, 3)))}
    tables = {"cos": rand(9, 6), "sin": rand(9, 6, seed=1)}
    check(
        contrib(
            "MRotaryEmbedding", feeds, tables, mrope_section=[3, 2, 1], num_heads=2, **attributes
        )
    )
