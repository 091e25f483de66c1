"""One row times a matrix, which has a kernel of its own on the CPU."""

import jax
import jax.numpy as jnp
import pytest

from tests.kit import check, f32, load, make, node, rand, randint


@pytest.mark.parametrize(
    ("op_type", "row", "matrix"),
    [
        pytest.param("MatMul", (1, 1, 512), (512, 512), id="token"),
        pytest.param("MatMul", (128,), (128, 70001), id="wide"),
        pytest.param("Gemm", (1, 96), (96, 3000), id="gemm"),
    ],
)
def test_matches_onnxruntime(op_type, row, matrix):
    check(node(op_type, {"a": rand(*row)}, {"b": rand(*matrix)}, case={"atol": 5e-5}))


@pytest.mark.parametrize(("platform", "highest"), [("cpu", False), ("cuda", True), ("tpu", True)])
@pytest.mark.parametrize(
    ("op_type", "row", "weights"),
    [
        ("MatMul", (1, 64), [(64, 64)]),
        ("MatMul", (1, 512), [(512, 512)]),
        ("RNN", (3, 1, 64), [(1, 64, 64), (1, 64, 64)]),
    ],
)
@pytest.mark.usefixtures("plain_kernels")
def test_only_accelerators_are_asked_for_the_highest_precision(
    op_type, row, weights, platform, highest
):
    """A CPU has it anyway, and leaves its fast kernel if asked."""
    x, constants = rand(*row), {f"w{i}": rand(*shape) for i, shape in enumerate(weights)}
    attributes = {"hidden_size": 64} if op_type == "RNN" else {}
    model = load(node(op_type, {"x": x}, constants, **attributes))
    text = jax.jit(lambda x: model(x)).trace(x).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {highest}


def test_bfloat16_row_that_another_node_makes_is_summed_in_float32():
    """8-bit numbers are exact in bfloat16, and their products are not."""
    x, w = randint(1, 5, dtype="int8", seed=1), randint(5, 12, dtype="int8")
    body = "c = Concat<axis=1>(x, h)\n w = Cast<to=16>(codes)\n y = MatMul(c, w)"
    feeds = {"x": x[:, :3].astype(jnp.bfloat16), "h": x[:, 3:].astype(jnp.bfloat16)}
    oracle = [(f32(x) @ f32(w)).astype(jnp.bfloat16)]
    check(make(17, body, feeds, {"codes": w}, oracle=oracle), jit=True)
