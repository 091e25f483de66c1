from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from onnx2jax.errors import OperatorError
from tests.kit import I64_MAX, I64_MIN, bools, check, f32, i64, load, node, rand
from tests.ops.drawing import check_any_way, check_transformed, constant, draws, values

DTYPES = ("f4", "f4", "i8", "i4")
REDUCTIONS = ("none", "add", "mul", "max", "min")


def indices_into(size, shape, seed=0):
    return np.asarray(np.random.RandomState(seed).randint(-size, size, shape), np.int64)


@given(draws)
def test_gather(draw):
    shape = draw.shape(1, empty=False)
    x, axis = values(shape, draw.one(*DTYPES, "?", "O")), draw.axis(len(shape))
    op_type = draw.one("Gather", "GatherElements", "GatherND")
    if op_type == "GatherND":
        batch = draw.int(0, len(shape) - 1)
        leading = shape[:batch] + draw.shape(0, 2)
        sizes = shape[batch : draw.int(batch + 1, len(shape))]
        indices = np.stack([indices_into(n, leading, n) for n in sizes], axis=-1)
        check_any_way(draw, node(op_type, {"x": x, "i": indices}, batch_dims=batch))
        return
    counts = draw.shape(0, 2) if op_type == "Gather" else [draw.int(1, n) for n in shape]
    indices = indices_into(shape[axis], counts).astype(draw.one("i8", "i4"))
    case = node(op_type, {"x": x, "i": indices}, axis=axis)
    if op_type == "Gather" and x.dtype == object:  # onnxruntime copies one string of each slice
        case.oracle = [np.asarray(x.take(indices, axis), object)]
    check_any_way(draw, case)


@given(draws)
def test_scatter(draw):
    shape, dtype, reduction = draw.shape(1, empty=False), draw.one(*DTYPES), draw.one(*REDUCTIONS)
    most = 1 if reduction == "none" else 6  # without a reduction, indices must not repeat
    if draw.flag():
        op_type, axis = "ScatterElements", draw.axis(len(shape))
        counts = [draw.int(1, size) for size in shape]
        counts[axis] = draw.int(0, most)
        indices = indices_into(shape[axis], counts)
    else:
        op_type, axis, depth, count = "ScatterND", None, draw.int(1, len(shape)), draw.int(0, most)
        indices = np.stack([indices_into(n, [count], n) for n in shape[:depth]], axis=-1)
        counts = [count, *shape[depth:]]
    feeds = {"x": values(shape, dtype), "i": indices, "u": values(counts, dtype, seed=1)}
    check_any_way(draw, node(op_type, feeds, axis=axis, reduction=reduction))


@given(draws)
def test_top_k(draw):
    shape = draw.shape(1, 3, empty=False)
    axis, x = draw.axis(len(shape)), values(shape, "i8").astype(draw.one(*DTYPES, "f8"))
    consts = {"k": i64([draw.int(0, shape[axis])])}
    check_any_way(
        draw, node("TopK", {"x": x}, consts, outputs="y, i", axis=axis, largest=draw.flag())
    )


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("x", [f32([-0.0, 0.0, -0.0]), i64([0, I64_MIN, I64_MAX])])
def test_top_k_of_extremes(x, folded):
    check(constant(node("TopK", {"x": x}, {"k": i64([3])}, outputs="y, i", largest=0), folded))


@pytest.mark.parametrize("folded", [False, True])
def test_scatter_mean_of_integers_does_not_overflow(folded):
    feeds = {"x": i64([I64_MAX, -1, 5]), "i": i64([0, 0, 1]), "u": i64([I64_MAX, I64_MAX - 1, -2])}
    options = {"oracle": [i64([I64_MAX - 1, -2, 5])]}
    check(
        constant(node("ScatterElements", feeds, opset=29, reduction="mean", case=options), folded)
    )


@pytest.mark.parametrize("reduction", ["add", "mul"])
def test_scatter_of_booleans(reduction):
    feeds = {"x": bools([1, 0, 1]), "i": i64([0, 1, 1]), "u": bools([0, 1, 1])}
    check(node("ScatterElements", feeds, reduction=reduction))


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_constant_index_out_of_range(op_type):
    x, indices = f32([1, 2]), i64([1, 2, -3]).reshape((3, 1) if op_type == "GatherND" else 3)
    with pytest.raises(OperatorError, match="index 2 is outside an axis of size 2"):
        load(node(op_type, {"x": x}, {"i": indices}))(x)


def test_circular_tensor_scatter():
    feeds = {"cache": rand(2, 2, 4, 3), "update": rand(2, 2, 2, 3), "at": i64([3, 1])}
    check_transformed(node("TensorScatter", feeds, opset=24, mode="circular"))


def test_transformations():
    x, indices = rand(3, 4), i64([[2, 0], [-1, 1]])
    check_transformed(node("GatherElements", {"x": x, "i": indices}, axis=1))
    check_transformed(node("ScatterND", {"x": x, "i": indices, "u": rand(2)}))
    check_transformed(node("TopK", {"x": x}, {"k": i64([2])}, outputs="y, i"))


@pytest.mark.parametrize("updates", [[5, 7, 2, 3], [0, 7, 2, 3], [0, 7, 0, 3]])
@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
def test_derivatives_of_a_scatter_that_multiplies(op_type, updates):
    """Three updates meet at one element, and none, one or two of them are zero."""
    places, feeds = i64([2, 0, -1, 2]), {"x": f32([1, 2, 3]), "u": f32(updates)}
    indices = {"i": places if op_type == "ScatterElements" else places[:, None]}
    model = load(node(op_type, feeds, indices, inputs="x, i, u", reduction="mul"))

    def by_hand(x, u):
        return x * jnp.stack([u[1], 1, u[0] * u[2] * u[3]])

    for derivative in partial(jax.jacrev, argnums=(0, 1)), partial(jax.hessian, argnums=1):
        got = jax.jit(derivative(lambda x, u: model(x, u)["y"]))(*feeds.values())
        jax.tree.map(np.testing.assert_allclose, got, jax.jit(derivative(by_hand))(*feeds.values()))
