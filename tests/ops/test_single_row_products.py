"""One row times a large matrix, which the CPU computes band by band."""

import pytest

from tests.kit import check, node, rand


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
