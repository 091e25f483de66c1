"""Layers in front of a Gather compute only the position that it keeps."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.kit import check, f32, i64, load, make, rand

# Every size is 4, so cutting the wrong axis or layer gives wrong numbers and not an error.
STEPS = [
    "{y} = MatMul({a}, matrix)",
    "{y} = MatMul(matrix, {a})",
    "{y} = MatMul({a}, {b})",
    "{y} = Add({a}, {b})",
    "{y} = Add({a}, vector)",
    "{y} = Mul(matrix, {a})",
    "{y} = Sub({a}, column)",
    "{y} = Add({a}, side)",
    "{y} = Tanh({a})",
    "{y} = Softmax<axis=1>({a})",
    "{y} = LayerNormalization<epsilon=0.1>({a}, vector, vector)",
    "{y} = LayerNormalization<axis=-2, epsilon=0.1>({a}, matrix)",
    "{y}_ = ReduceMean<axes=[-1]>({a})\n {y} = Sub({b}, {y}_)",
    "{y}_ = ReduceMean<axes=[1]>({a})\n {y} = Sub({b}, {y}_)",
    "{y}_ = ReduceMean<axes=[-1], keepdims=0>({a})\n {y} = Sub({b}, {y}_)",
]
CONSTANTS = {"matrix": rand(4, 4) / 2, "vector": rand(4, seed=1), "column": rand(4, 1, seed=2)}
HEAD = """
    h = MatMul(x, matrix)
    sum = Add(h, x)
    normal = LayerNormalization(sum, vector)
    y = Gather<axis=1>(normal, index)
"""


def head(x, index=0, outputs="y"):
    return make(17, HEAD, {"x": x}, CONSTANTS | {"index": i64(index)}, outputs=outputs, atol=1e-5)


@given(st.data())
def test_random_layers_match_onnxruntime(data):
    values, lines = ["x"], []
    steps = data.draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5))
    steps.insert(data.draw(st.integers(0, len(steps))), STEPS[0])
    for count, step in enumerate(steps):
        lines.append(step.format(a=values[-1], b=data.draw(st.sampled_from(values)), y=f"v{count}"))
        values.append(f"v{count}")
    lines.append(f"y = Gather<axis={data.draw(st.integers(-3, 2))}>({values[-1]}, index)")
    side = rand(*data.draw(st.sampled_from([(4,), (4, 1, 1), (4, 1, 4, 4)])), seed=3)
    constants = CONSTANTS | {"index": i64(data.draw(st.integers(-4, 3)))}
    check(make(17, "\n".join(lines), {"x": rand(4, 4, 4), "side": side}, constants, atol=1e-5))


@pytest.mark.parametrize(("outputs", "rows"), [("y", 1), ("y, sum", 7)])
@pytest.mark.usefixtures("plain_kernels")
def test_product_is_cut_unless_something_else_reads_it(outputs, rows):
    case = head(x := rand(2, 7, 4), -2, outputs)
    check(case, jit=True)
    assert f"f32[2,{rows},4] = dot_general" in str(jax.make_jaxpr(load(case))(x))


def test_gradients_are_those_of_the_whole_layers():
    x = rand(2, 7, 4)
    cut, whole = (
        jax.grad(lambda model, x: (model(x)["y"] ** 3).sum(), (0, 1))(load(head(x, 3, outputs)), x)
        for outputs in ("y", "y, normal")
    )
    for got, want in zip(jax.tree.leaves(cut), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_index_out_of_range_is_still_refused():
    with pytest.raises(onnx2jax.OperatorError, match=r"Gather.*7"):
        load(head(x := rand(2, 7, 4), 7))(x)


def test_index_out_of_range_is_refused_among_constants():
    body = "s = Add(tall, vector)\n h = MatMul(s, matrix)\n y = Gather(h, index)"
    with pytest.raises(onnx2jax.OperatorError, match="index 9"):
        load(make(17, body, {}, CONSTANTS | {"tall": rand(5, 1), "index": i64(9)}))()


def test_rank_of_a_bound_does_not_move_the_axis():
    body = "h = MatMul(x, matrix)\n c = Clip(h, low)\n y = Gather<axis=1>(c, index)"
    x, constants = rand(3, 4), CONSTANTS | {"low": f32([[[-9]]]), "index": i64(1)}
    got = load(make(17, body, {"x": x}, constants))(x)["y"]
    np.testing.assert_allclose(got, (x @ CONSTANTS["matrix"])[:, 1], atol=1e-6)


def test_layers_may_start_from_strings():
    body = "n = Cast<to=1>(text)\n s = Add(n, x)\n h = MatMul(s, matrix)\n y = Gather(h, index)"
    feeds = {"text": np.array([["1.5"], ["-2"]], object), "x": rand(2, 4)}
    check(make(17, body, feeds, CONSTANTS | {"index": i64(1)}, atol=1e-5))
