"""Dense and Conv nodes, and what they carry."""

import json

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.cli import main
from onnx2jax.tools.inspection.inventory import describe_optimization
from tests.kit import check, f32, i8, load, make, optimized, rand, randint, u8

FEEDS = {"x": rand(2, 4), "image": rand(1, 4, 3, 3), "plane": rand(3, 3)}
CONSTANTS = {
    "w": rand(4, 4),
    "v": rand(4, 4, seed=1),
    "b": rand(4),
    "row": rand(1, 4),
    "column": rand(4, 1, 1),
    "kernel": rand(4, 4, 1, 1),
    "positive": f32([1, 2, 3, 4]),
    "codes": randint(4, 4, dtype="int8"),
    "filters": randint(4, 4, 1, 1, dtype="uint8"),
    "steps": f32([0.01, 0.02, 0.03, 0.04]),
    "zeros": i8([1, 0, -1, 2]),
    "middle": u8(128),
    "step": f32(0.01),
    "low": f32(-0.2),
}
QUANTISED = "quantised weights"
LAYERS = {
    "all": (
        "m = MatMul(x, w); a = Add(b, m); r = Add(x, a); y = Relu(r)",
        ["Dense bias residual Relu"],
    ),
    "gemm": ("m = Gemm<transB=1>(x, w, b); y = Clip(m, low)", ["Dense bias Clip"]),
    "scaled-gemm": ("y = Gemm<alpha=2.0>(x, w, b)", ["Gemm"]),
    "row-bias": ("m = MatMul(x, w); y = Add(m, row)", ["Dense bias"]),
    "scalar-added": ("m = MatMul(x, w); y = Add(m, low)", ["Dense Affine"]),
    "silu": ("m = MatMul(x, w); s = Sigmoid(m); y = Mul(m, s)", ["Dense Swish"]),
    "added-after": ("m = MatMul(x, w); t = Tanh(m); y = Add(t, x)", ["Dense Tanh residual"]),
    "read-twice": ("m = MatMul(x, w); t = Tanh(m); y = Sub(t, m)", ["Dense", "Tanh", "Sub"]),
    "siblings": (
        "q = MatMul(x, w); a = Add(q, b); k = MatMul(x, v); y = Sub(a, k)",
        ["Dense bias", "Split", "Sub"],
    ),
    "sibling-with-a-row-bias": (
        "q = MatMul(x, w); k = MatMul(x, v); a = Add(k, row); y = Sub(q, a)",
        ["Dense bias", "Split", "Sub"],
    ),
    "conv": (
        "c = Conv(image, kernel); n = BatchNormalization(c, b, b, steps, positive); "
        "r = Add(n, image); y = LeakyRelu<alpha=0.3>(r)",
        ["Conv bias residual LeakyRelu"],
    ),
    "conv-bias": ("c = Conv(image, kernel); y = Add(c, column)", ["Conv bias"]),
    "conv-lower-rank": ("c = Conv(image, kernel); y = Add(c, plane)", ["Conv", "Add"]),
    "int8": (
        "d = DequantizeLinear<axis=1>(codes, steps, zeros); m = MatMul(x, d); y = Add(m, b)",
        [f"Dense {QUANTISED} bias"],
    ),
    "int8-conv": (
        "d = DequantizeLinear(filters, step, middle); c = Conv(image, d, b); y = Relu(c)",
        [f"Conv {QUANTISED} bias Relu"],
    ),
    "dynamic": (
        "q, s, z = DynamicQuantizeLinear(x); i = MatMulInteger(q, codes, z); f = Cast<to=1>(i); "
        "k = Mul(s, step); m = Mul(f, k); a = Add(m, b); y = Relu(a)",
        [f"Dense {QUANTISED} bias Relu"],
    ),
}


def layered(body, **feeds):
    return make(17, body.replace(";", "\n"), FEEDS | feeds, CONSTANTS, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_in_its_neighbours(name):
    body, wanted = LAYERS[name]
    case = layered(body)
    nodes = describe_optimization(optimized(load(case))).nodes
    assert [" ".join([x.operator.removeprefix("onnx2jax."), *x.carries]) for x in nodes] == wanted
    check(case, jit=True)


@pytest.mark.parametrize("name", ["int8", "int8-conv"])
@pytest.mark.parametrize("compact", [False, True])
def test_quantised_weights_are_dequantised_once_unless_compact(name, compact):
    case = layered(LAYERS[name][0])
    held = jax.tree.leaves(load(case, compact_weights=compact).freeze(case.feeds))
    assert any(x.dtype.itemsize == 1 for x in held) == compact
    check(case, compact_weights=compact)


def test_gradients_reach_each_sibling_and_its_bias():
    model, x = load(layered(LAYERS["siblings"][0])), FEEDS["x"]
    gradients = jax.grad(lambda params: model.apply(params, FEEDS)["y"].sum())(model.params)
    np.testing.assert_allclose(gradients["w"], x.T @ np.ones((2, 4)), atol=1e-6)
    np.testing.assert_allclose(gradients["v"], -gradients["w"])
    np.testing.assert_allclose(gradients["b"], [2] * 4)


def test_an_error_names_the_one_node_at_fault():
    body = "m = MatMul(x, w); r = Add(m, other); y = Relu(r)".replace(";", "\n")
    feeds = {"x": rand(2, 4), "other": rand(3, 4)}
    model = load(make(17, body, feeds, {"w": rand(4, 4)}, dims={"other": [None, 4]}))
    with pytest.raises(onnx2jax.OperatorError, match=r"^node 'r' \(Add, opset 17\) cannot run"):
        model(feeds)


def test_a_profile_names_the_files_nodes():
    groups = load(layered(LAYERS["all"][0])).profile(FEEDS).groups
    [group] = [group for group in groups if group.nodes]
    assert group.nodes == ("m", "a", "r", "y")
    assert group.op_types == ("MatMul", "Add", "Add", "Relu")
    assert group.flops == 2 * 2 * 4 * 4


def test_inspect_shows_what_fused_and_what_did_not(tmp_path, capsys):
    path = tmp_path / "m.onnx"
    body = "m = MatMul(x, w); a = Add(m, b); t = Tanh(a); y = Sub(t, a)"
    path.write_bytes(layered(body).model.SerializeToString())
    assert main(["inspect", str(path), "--optimized"]) == 0
    text = capsys.readouterr().out
    assert "onnx2jax.Dense + bias" in text
    assert "activation at node 't': 'a' is also needed elsewhere" in text
    assert main(["inspect", str(path), "--optimized", "--json"]) == 0
    first = json.loads(capsys.readouterr().out)["optimized"]["nodes"][0]
    assert (first["nodes"], first["type"]) == (["m", "a"], "float32[2, 4]")
