import jax
import numpy as np
import pytest
from hypothesis import given

from tests.kit import check, f32, i32, i64, load, make, node, rand
from tests.ops.drawing import check_transformed, draws, values

REFERENCE = {"oracle": "reference", "atol": 1e-5}


@given(draws)
def test_attention(draw):
    batch, shared, queries, keys = draw.int(1, 2), draw.int(1, 2), draw.int(1, 4), draw.int(1, 4)
    heads, past, packed = shared * draw.int(1, 2), draw.one(0, 0, 3), draw.flag()

    def tensor(count, length, width, seed):
        shape = (batch, length, count * width) if packed else (batch, count, length, width)
        return rand(*shape, seed=seed)

    feeds = {
        "q": tensor(heads, queries, 4, 0),
        "k": tensor(shared, keys, 4, 1),
        "v": tensor(shared, keys, 3, 2),
    }
    if dtype := draw.one(None, "f4", "?"):
        feeds["mask"] = values([*draw.one([], [batch, 1], [1, heads]), queries, past + keys], dtype)
    if past:
        feeds |= {"pk": rand(batch, shared, past, 4), "pv": rand(batch, shared, past, 3)}
    elif draw.flag():
        feeds["lengths"] = i64(draw.ints(batch, 1, keys))
    names = ("q", "k", "v", "mask", "pk", "pv", "lengths")
    case = node(
        "Attention",
        feeds,
        opset=25,
        inputs=", ".join(name if name in feeds else '""' for name in names),
        outputs="y, present_k, present_v" if past else "y",
        case=REFERENCE,
        is_causal=draw.flag(),
        kv_num_heads=shared if packed else None,
        left_window_size=draw.one(None, 1),
        q_num_heads=heads if packed else None,
        scale=draw.one(None, 0.25),
        softcap=draw.one(None, 0.5),
    )
    check(case)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 12), (2, 2, 3, 6)])
def test_rotary_embedding(shape, interleaved):
    positions = i64([[0, 1, 2], [4, 0, 3]])
    feeds = {"x": rand(*shape), "cos": rand(5, 2), "sin": rand(5, 2, seed=1), "at": positions}
    attributes = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
    check(node("RotaryEmbedding", feeds, opset=23, **attributes))


@pytest.mark.parametrize(("q_heads", "v_heads"), [(4, 0), (2, 4)])
def test_linear_attention(q_heads, v_heads):
    heads = v_heads or 2
    feeds = {
        "q": rand(2, 3, q_heads * 3),
        "k": rand(2, 3, 2 * 3, seed=1),
        "v": rand(2, 3, heads * 2),
        "state": rand(2, heads, 3, 2),
        "decay": -np.abs(rand(2, 3, heads * 3)),
        "beta": rand(2, 3, 1),
    }
    attributes = {"q_num_heads": q_heads, "kv_num_heads": 2, "v_num_heads": v_heads}
    check(
        node("LinearAttention", feeds, opset=29, outputs="y, s, all", case=REFERENCE, **attributes)
    )


def test_transformations():
    feeds = {name: rand(1, 2, 3, 4, seed=seed) for seed, name in enumerate("qkv")}
    check_transformed(node("Attention", feeds, opset=23, is_causal=1))


BLIND = {name: rand(1, 2, 8, 16, seed=ord(name)) for name in "qkv"}
BIAS = f32(np.where(np.tri(8, k=-1), 0, -np.inf)).reshape(1, 1, 8, 8)  # the first query sees no key
PACKED = {name: x.swapaxes(1, 2).reshape(1, 8, 32) for name, x in BLIND.items()}
FLEX = """y = ai.onnx.preview.FlexAttention<
    score_mod = masked (float[1, 2, 8, 8] s) => (float[1, 2, 8, 8] h) { h = Add(s, bias) },
    prob_mod = cleared (float[1, 2, 8, 8] p) => (float[1, 2, 8, 8] w) {
        n = IsNaN(p) w = Where(n, zero, p) }>(q, k, v)"""
GROUPED = """y = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
    q, k, v, "", "", last, total, "", "", "", bias, sink)"""


@pytest.mark.parametrize(
    ("body", "feeds"),
    [
        pytest.param("y = Attention(q, k, v, bias)", BLIND, id="bias"),
        pytest.param("m = Equal(bias, zero) y = Attention(q, k, v, m)", BLIND, id="mask"),
        pytest.param(FLEX, BLIND, id="flex"),
        pytest.param(GROUPED, PACKED, id="sink"),
    ],
)
def test_query_that_sees_no_key_adds_nothing_to_a_gradient(body, feeds):
    consts = {"bias": BIAS, "zero": f32(0), "sink": f32([-1e3, -1e3])}
    case = make(23, body, feeds, consts | {"last": i32([7]), "total": i32(8)})
    case.model.opset_import.add(domain="ai.onnx.preview", version=1)
    model = load(case)

    def plain(x):
        q, k, v = (x[name] for name in "qkv")
        return jax.nn.softmax(q[:, :, 1:] @ k.mT / 4 + BIAS[:, :, 1:]) @ v

    got = jax.jit(jax.grad(lambda x: (model(x)["y"] ** 2).sum()))(feeds)
    want = jax.jit(jax.grad(lambda x: (plain(x) ** 2).sum()))(BLIND)
    for name, x in got.items():
        x = x.reshape(1, 8, 2, 16).swapaxes(1, 2) if feeds is PACKED else x
        np.testing.assert_allclose(x, want[name], atol=1e-5, equal_nan=False)
