"""One row times a matrix, which has a kernel of its own on the CPU."""

import jax
import pytest

from tests.kit import check, load, node, rand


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
