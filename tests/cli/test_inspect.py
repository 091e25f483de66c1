import jax
import numpy as np
import onnx
import pytest

from onnx2jax import DynamicShapeError
from onnx2jax.runtime.weight_cache import WeightCache
from tests.encoders import LAYER_SIZE, classifier
from tests.kit import f32, i64, load, make, node, rand, strings
from tests.models import convnet, encoder, mlp


def test_describes_a_model_for_the_given_dimensions(cli):
    case = mlp()
    onnx.helper.set_model_props(case.model, {"licence": "MIT"})
    result = cli("inspect", case, "--json", "--dim", "batch=7")
    report = result.json
    assert (result.code, report["runnable"], report["unsupported"]) == (0, True, [])
    assert report["inputs"] == [
        {
            "name": "x",
            "kind": "tensor",
            "dtype": "float32",
            "shape": ["batch", 4],
            "optional": False,
        }
    ]
    assert (report["opsets"], report["metadata"]) == ({"ai.onnx": 17}, {"licence": "MIT"})
    assert report["op_counts"] == {"Gemm": 1, "Tanh": 1, "MatMul": 1, "Add": 1}
    assert report["parameters"] == {"count": 67, "bytes": 268, "by_dtype": {"float32": 67}}
    assert (report["flops"], report["flops_complete"]) == (2 * 7 * (32 + 24), True)
    assert (report["shapes"]["h"], report["shapes"]["y"]) == ([7, 8], [7, 3])
    assert report["jit"]["possible"] is True


def test_text_says_which_sizes_it_assumed(cli):
    out = cli("inspect", encoder(), "--dim", "sequence=5", "--shapes").out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "assumed batch=1; choose with --dim" in lines
    assert "ids int64[batch, sequence] [1, 5]" in lines
    assert "Gather [1, 5, 4] words" in lines
    assert "jit yes" in lines


def test_neither_packs_weights_nor_allocates_inputs(cli, monkeypatch):
    monkeypatch.setattr(WeightCache, "arrays", lambda *_: pytest.fail("weights were packed"))
    limit = f"tensor_bytes={10**15}"
    report = cli("inspect", convnet(), "--json", "--dim", f"batch={10**9}", "--limit", limit).json
    assert (report["shapes"]["y"], report["jit"]["possible"]) == ([10**9, 2], True)


def test_unsupported_nodes_leave_the_rest_described(cli):
    body = """
        h = MatMul(x, w)
        a = custom.Mystery(h)
        b = custom.Mystery(a)
        c = Relu<colour=1>(b)
        y = MatMul(c, w)"""
    result = cli("inspect", make(17, body, {"x": rand(2, 3)}, {"w": rand(3, 3)}), "--json")
    report = result.json
    assert (result.code, report["runnable"], report["jit"]["possible"]) == (1, False, None)
    assert [(x["operator"], x["reason"], x["nodes"]) for x in report["unsupported"]] == [
        ("custom.Mystery", "has no lowering", ["a", "b"]),
        ("Relu", "has the unknown attribute 'colour'", ["c"]),
    ]
    assert (report["flops"], report["flops_complete"]) == (2 * 2 * 9, False)
    assert report["shapes"].keys() == {"x", "w", "h"}
    assert "at least 36" in cli("inspect", None).out


def test_a_model_that_is_one_unknown_node(cli):
    result = cli("inspect", make(17, "y = custom.Mystery(x)", {"x": rand(2)}))
    assert result.code == 1
    assert "custom.Mystery (opset 1) has no lowering" in result.out


_GROWING = """
    y = Loop(n, , x) <body = b (int64 i, bool go, float[?] s) => (bool on, float[?] t) {
        on = Identity(go)
        t = Concat<axis=0>(s, s)
    }>"""


@pytest.mark.parametrize(
    ("case", "blocker"),
    [
        (make(17, "p = Relu(x)\n n = NonZero(p)\n y = Neg(n)", {"x": rand(4)}), ("n", "NonZero")),
        (node("Reshape", {"x": rand(4), "to": i64([2, 2])}), ("y", "Reshape")),
        (make(17, _GROWING, {"x": rand(2), "n": i64(2)}), ("y", "Loop")),
        (make(17, _GROWING, {"x": rand(2)}, {"n": i64(2)}), None),
        (node("RandomNormalLike", {"x": rand(2)}), None),
        (node("ai.onnx.ml.ZipMap", {"x": rand(1, 2)}, classlabels_strings=["a", "b"]), None),
    ],
    ids=["nonzero", "shape-input", "growing-loop", "unrolled-loop", "random", "maps"],
)
def test_the_verdict_on_jit_is_what_jit_does(cli, case, blocker):
    result = cli("inspect", case, "--json")
    verdict = result.json["jit"]
    assert (result.code, verdict["possible"]) == (0, blocker is None)
    assert (verdict["node"], verdict["operator"]) == (blocker or (None, None))
    jitted = jax.jit(lambda feeds, key: load(case)(feeds, rng_key=key))
    if blocker:
        with pytest.raises(DynamicShapeError, match=blocker[1]):
            jitted.trace(case.feeds, jax.random.key(0))
    else:
        jitted.trace(case.feeds, jax.random.key(0))


def test_strings_prevent_jit(cli):
    case = node("StringConcat", {"a": strings(["x"])}, {"b": strings(["y"])})
    verdict = cli("inspect", case, "--json").json["jit"]
    assert (verdict["possible"], verdict["operator"]) == (False, "StringConcat")


def test_a_given_value_resolves_the_shapes_that_it_decides(cli):
    case = node("Reshape", {"x": rand(4), "to": i64([2, 2])})
    assert "y" not in cli("inspect", case, "--json").json["shapes"]
    assert cli("inspect", case, "--json", "--value", "to=[4, 1]").json["shapes"]["y"] == [4, 1]


def test_sizes_that_the_model_cannot_take_are_reported_with_the_rest(cli):
    guessed = cli("inspect", encoder(), "--json")
    assert (guessed.code, guessed.json["runnable"]) == (0, None)
    result = cli("inspect", None, "--json", "--dim", "sequence=17", "--dim", "batch=1")
    assert (result.code, result.json["op_counts"]["Gather"]) == (1, 1)
    assert "node 'sum' (Add" in result.json["failure"]


def test_an_input_of_unknown_rank_leaves_shapes_unknown(cli):
    result = cli("inspect", make(17, "y = Abs(x)", {"x": f32([1])}, dims={"x": None}), "--json")
    assert (result.code, result.json["shapes"], result.json["jit"]["possible"]) == (0, {}, None)
    assert "input 'x' cannot be made up; give it with --input" in cli("inspect", None).out
    np.save("x.npy", rand(3))
    assert cli("inspect", None, "--json", "-i", "x.npy").json["shapes"]["y"] == [3]


def test_tree_has_the_modules_even_if_a_node_cannot_run(cli):
    case, _ = classifier()
    text = cli("inspect", case, "--tree", "--dim", "batch=3", "--dim", "length=5").out
    assert f"encoder.layer.1: {LAYER_SIZE:,} params" in text
    assert "float32[3, 2, 5, 5]" in text
    case.model.graph.node[-1].op_type = "Unheard"
    result = cli("inspect", case, "--tree", "--json")
    embeddings, encoder, head = result.json["tree"]["modules"]
    assert (result.code, embeddings["path"], encoder["params"]) == (1, "embeddings", 2 * LAYER_SIZE)
    assert head["tensors"][-1] == {
        "role": "Unheard",
        "name": "logits",
        "type": "float32[batch, 3]",
        "remark": "",
    }
