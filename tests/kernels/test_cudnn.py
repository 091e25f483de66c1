"""What cuDNN's attention is given, and what is made of its result.

Without an NVIDIA GPU, XLA's attention stands in for it. tests/test_h100.py compiles the real one.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from onnx2jax.kernels import cudnn
from onnx2jax.runtime import target
from tests.accelerators import pretend_gpu
from tests.kit import INF, bools, f16, f32, i32, load, make, node, rand


def stand_in(q, k, v, bias, *, scale, implementation=None, xla=jax.nn.dot_product_attention):
    """It takes only what cuDNN is sure to get right."""

    def check(bias):
        assert (bias.max(-1) == 0).all()
        assert bias.min() >= -(2**15)

    if implementation == "cudnn":
        assert q.dtype == k.dtype == v.dtype in (jnp.float16, jnp.bfloat16)
        if bias is not None:
            assert (bias.dtype, bias.shape[2:]) == (q.dtype, (q.shape[1], k.shape[1]))
            jax.debug.callback(check, bias)
    return xla(*(x.astype(np.float32) for x in (q, k, v)), bias, scale=scale).astype(q.dtype)


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the queries that cuDNN is given."""
    if not target.choose_target((), traced=True).cudnn:
        pytest.skip("there are several GPUs, or one that is too old for cuDNN's attention")
    if not target._nvidia_gpus():
        pretend_gpu(monkeypatch)
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    calls, fused = [], cudnn._fused
    monkeypatch.setattr(cudnn, "_is_offered", lambda features: True)
    monkeypatch.setattr(cudnn, "_fused", lambda q, *rest: calls.append(q.shape) or fused(q, *rest))
    return calls


# The queries see some keys, none, all, and only the last.
SEEN = bools([[1, 1, 0, 1, 0], [0] * 5, [1] * 5, [0] * 4 + [1]])
BIASED = "b = Add(s, bias)\n p = Softmax(b)"
FILLED = "b = Where(seen, s, fill)\n p = Softmax(b)"
BOTH = "t = Where(seen, s, fill)\n b = Add(t, bias)\n p = Softmax(b)"
CLEARED = "b = Add(s, bias)\n r = Softmax(b)\n n = IsNaN(r)\n p = Where(n, zero, r)"
LOWEST = np.finfo(np.float32).min


def spelled(middle, dtype="float16", queries=4, shared=2, dims=None, **constants):
    shapes = {"q": (3, 2, queries, 8), "k": (3, shared, 8, 5), "v": (3, shared, 5, 8)}
    feeds = {name: rand(*shape, seed=ord(name), dtype=dtype) for name, shape in shapes.items()}
    constants = {name: np.asarray(x, dtype) for name, x in {"zero": 0, **constants}.items()}
    body = f"s = MatMul(q, k)\n {middle}\n y = MatMul(p, v)"
    return make(17, body, feeds, constants | {"seen": SEEN}, dims=dims)


def heads(*shapes):
    pairs = zip("qkv", shapes, strict=True)
    return {name: rand(*shape, seed=ord(name), dtype="float16") for name, shape in pairs}


GROUPED = heads((3, 4, 4, 8), (3, 2, 5, 8), (3, 2, 5, 8))
FUSED = {
    "bare": lambda: spelled("p = Softmax(s)"),
    "divided": lambda: spelled("t = Div(s, c)\n p = Softmax(t)", c=3),
    "one-key-head": lambda: spelled("p = Softmax(s)", shared=1),
    "bias-for-each-key": lambda: spelled(BIASED, bias=3 * rand(3, 1, 1, 5) + 100),
    "bias-for-each-head": lambda: spelled(BIASED, bias=3 * rand(2, 4, 5)),
    "empty-row-is-nan": lambda: spelled(BIASED, bias=np.where(SEEN, 0, -INF)),
    "empty-row-is-cleared": lambda: spelled(CLEARED, bias=np.where(SEEN, 0, -INF)),
    "filled-row-is-cleared": lambda: spelled(
        CLEARED.replace("Add(s, bias)", "Where(seen, s, fill)"), fill=-INF
    ),
    "lowered-row-attends": lambda: spelled(BIASED, bias=np.where(SEEN, 0, -10000)),
    "swallowed-row-is-a-mean": lambda: spelled(BIASED, "float32", bias=np.where(SEEN, 0, LOWEST)),
    "filled-row-is-a-mean": lambda: spelled(FILLED, fill=-65504),
    "filled-and-biased": lambda: spelled(BOTH, "float32", fill=LOWEST, bias=rand(3, 1, 1, 5)),
    "operator": lambda: node("Attention", GROUPED | {"mask": SEEN}, opset=23),
    "causal-operator": lambda: node("Attention", GROUPED, opset=23, is_causal=1),
    "multi-head": lambda: node(
        "com.microsoft.MultiHeadAttention",
        heads((3, 4, 16), (3, 5, 16), (3, 5, 16)) | {"lengths": i32([5, 0, 2])},
        inputs='q, k, v, "", lengths',
        outputs="float16[3,4,16] y",
        num_heads=2,
    ),
}
DECLINED = {
    "float32": lambda: spelled("p = Softmax(s)", "float32"),
    "one-query": lambda: spelled("p = Softmax(s)", queries=1),
    "scale-for-each-key": lambda: spelled("t = Mul(s, c)\n p = Softmax(t)", c=rand(5)),
    "scale-that-may-overflow": lambda: spelled("t = Div(s, c)\n p = Softmax(t)", c=0.01),
    "fill-that-counts": lambda: spelled(FILLED, fill=-1),
    "fill-that-a-bias-rivals": lambda: spelled(BOTH, fill=-10000, bias=f32([-10000, 0, 0, 0, 0])),
    "bias-that-adds-an-axis": lambda: spelled(BIASED, bias=rand(2, 1, 1, 1, 5)),
    "soft-cap": lambda: node("Attention", GROUPED, opset=23, softcap=0.5),
    "narrower-values": lambda: node("Attention", GROUPED | {"v": f16(rand(3, 2, 5, 4))}, opset=23),
}


def pair(case):
    """The model as it takes cuDNN, and in plain JAX, which other tests hold to onnxruntime."""
    precision = "bfloat16" if case.feeds["q"].dtype == np.float32 else "highest"
    return load(case, precision=precision), load(case, kernels="xla")


def assert_rounded(got, want, dtype=np.float16):
    """They differ by a few roundings of numbers below 1."""
    assert got.dtype == want.dtype
    atol = 2 * float(jnp.finfo(jnp.bfloat16 if dtype == np.float32 else dtype).eps)
    np.testing.assert_allclose(f32(got), f32(want), rtol=0, atol=atol)


@pytest.mark.parametrize("name", FUSED)
def test_fused_result_is_the_plain_one(name, calls):
    case = FUSED[name]()
    fused, plain = pair(case)
    want = plain(case.feeds)["y"]
    assert not calls
    assert_rounded(fused(case.feeds)["y"], want, want.dtype)
    assert len(calls) == 1


@pytest.mark.parametrize("name", DECLINED)
def test_other_jobs_are_declined(name, calls):
    case = DECLINED[name]()
    jax.eval_shape(load(case), case.feeds)
    assert not calls


def test_a_key_that_no_query_sees_may_hold_anything(calls):
    feeds = GROUPED | {"k": GROUPED["k"].copy(), "mask": SEEN & bools([1, 1, 1, 0, 1])}
    case = node("Attention", feeds, opset=23, scale=1.0)
    fused, plain = pair(case)
    want = plain(feeds)["y"]
    feeds["k"][:, :, 3] = 60000
    assert_rounded(fused(feeds)["y"], want)
    assert calls


def test_padding_does_not_reach_the_result(calls):
    dims = {"q": (3, 2, "m", 8), "k": (3, 2, 8, "n"), "v": (3, 2, "n", 8)}
    case = spelled("p = Softmax(s)", dims=dims)
    got = load(case, buckets={"m": [8], "n": [8]}, shapes="padded")(case.feeds)["y"]
    assert_rounded(got, pair(case)[1](case.feeds)["y"])
    assert set(calls) == {(3, 8, 2, 8)}


@pytest.mark.parametrize("mapped", ["q", "v", "mask"])
def test_mapped_axis_joins_the_batch(mapped, calls):
    case = FUSED["operator"]()
    x = case.feeds[mapped]

    def results(model):
        call = jax.vmap(lambda x: model(case.feeds | {mapped: x})["y"], in_axes=-1)
        return jax.jit(call)(np.stack([x, x[::-1]], -1))

    assert_rounded(*map(results, pair(case)))
    assert (6, 4, 4, 8) in calls


@pytest.mark.parametrize("name", ["empty-row-is-cleared", "filled-row-is-cleared"])
def test_derivatives_are_those_of_the_plain_form(name, calls):
    case = FUSED[name]()

    def derivatives(model):
        def total(feeds):
            return model(feeds)["y"].astype(np.float32).sum()

        return jax.jit(lambda x: (jax.grad(total)(x), jax.jvp(total, [x], [x])[1]))(case.feeds)

    fused, plain = map(derivatives, pair(case))
    assert calls
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-3, 1e-3, False), fused, plain)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["fallback", "gradient"])
def test_plain_form_of_a_long_operator_makes_its_mask_block_by_block(transform, calls):
    def largest_operand(length):
        case = node("Attention", heads(*[(1, 1, length, 8)] * 3), opset=23, is_causal=1)
        model = load(case)
        traced = jax.make_jaxpr(transform(lambda x: model(x)["y"].astype(np.float32).sum()))
        loops = [x for x in equations(traced(case.feeds).jaxpr) if x.primitive.name == "scan"]
        return max(x.aval.size for loop in loops for x in loop.invars)

    assert largest_operand(16384) <= 2 * largest_operand(8192)  # a whole mask would grow fourfold
    assert calls


def test_export_has_no_custom_call(calls):
    load(FUSED["bare"]()).export(platforms=["cuda"])
    assert not calls


def test_program_for_several_devices_is_plain(calls):
    case, mesh = FUSED["bare"](), jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    model, feeds = load(case), jax.device_put(case.feeds, jax.NamedSharding(mesh, jax.P()))
    model.warmup(feeds)
    assert not calls
    assert "method=cudnn" not in jax.jit(model).lower(feeds).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("capabilities", "direct", "traced"),
    [(["9.0"], True, True), (["10.0"] * 2, True, False), (["7.5"], False, False)],
)
def test_gpus_decide(capabilities, direct, traced, monkeypatch):
    gpus = [SimpleNamespace(compute_capability=x) for x in capabilities]
    monkeypatch.setattr(target, "_nvidia_gpus", lambda: gpus)
    assert target._direct("gpu", None).cudnn == direct
    assert target.choose_target((), traced=True).cudnn == traced
    assert not target._direct("cpu", None).cudnn
