import pytest

from tests.kit import check, i64, node, rand
from tests.ops.drawing import values


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 1, 2, 3), (4, 3, 2)), ((3,), (2, 3, 4)), ((2, 0), (0, 3))]
)
def test_mat_mul(a, b):
    check(node("MatMul", {"a": rand(*a)}, {"b": rand(*b)}))


@pytest.mark.parametrize("bias", [(), (4,), (2, 1)])
def test_gemm(bias):
    consts = {"b": rand(4, 3), "c": rand(*bias)}
    check(node("Gemm", {"a": rand(3, 2)}, consts, alpha=0.5, beta=2.0, transA=1, transB=1))


def test_gemm_with_leading_axes():
    a, b = rand(2, 3, 4), rand(3, 5)
    check(
        node("Gemm", {"a": a, "b": b}, opset=29, transA=1, case={"oracle": [a.swapaxes(1, 2) @ b]})
    )


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype"),
    [
        ("b i j, b j k -> b k i", [(2, 3, 4), (2, 4, 5)], "f4"),
        ("...ii->...i", [(2, 3, 3)], "f8"),
        ("ba", [(2, 3)], "i8"),
        ("...i,...i", [(2, 1, 3), (1, 4, 3)], "f4"),
        ("ij,jk,k->", [(2, 3), (3, 4), (4,)], "i4"),
    ],
)
def test_einsum(equation, shapes, dtype):
    feeds = {f"x{i}": values(shape, dtype) for i, shape in enumerate(shapes)}
    check(node("Einsum", feeds, equation=equation))


@pytest.mark.parametrize("shape", [(2, 2), (2, 5, 5)])
def test_det(shape):
    check(node("Det", {"x": rand(*shape)}))


@pytest.mark.parametrize("groups", [[[2]], [[0, 2], [1, 1], [2, 0]]], ids=["few", "many"])
def test_grouped_mat_mul(groups):
    feeds = {"x": rand(len(groups), 4), "w": rand(3, 5, 4), "g": i64(groups), "b": rand(3, 5)}
    check(node("GroupedMatMul", feeds, opset=29, transB=1, case={"oracle": "reference"}))
