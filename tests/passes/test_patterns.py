"""The matcher, through small rewrites of its own."""

import numpy as np
import pytest

from onnx2jax import passes
from onnx2jax.passes.patterns import NOTHING, near, op, rewrite
from tests.kit import check, f16, f32, i64, load, make, operators, optimized, rand
from tests.verifying import verified


@pytest.fixture
def only(monkeypatch):
    return lambda one: monkeypatch.setattr(passes, "PIPELINE", [verified(one)])


@rewrite
def thrice(x, y):
    return x * y * near(3), op.Sum(x * y, x * y, x * y)


def product(body, three=3, dtype=f32, outputs="y"):
    feeds = {"a": dtype(rand(2, 3)), "b": dtype(rand(2, 3, seed=1))}
    return make(17, body, feeds, {"c": dtype(three)}, outputs=outputs, rtol=2e-3)


@pytest.mark.parametrize("inner", ["a, b", "b, a", "a, c", "c, b"])
@pytest.mark.parametrize("outer", ["t, {}", "{}, t"])
def test_a_product_matches_in_any_order_and_with_any_brackets(only, inner, outer):
    [rest] = set("abc") - set(inner)
    case = product(f"t = Mul({inner})\n y = Mul({outer.format(rest)})")
    only(thrice)
    assert operators(load(case))[-1] == "Sum"
    check(case)


@pytest.mark.parametrize(
    ("three", "dtype", "fires"),
    [(3.00001, f32, True), (3.001, f32, False), (3.002, f16, True), ([3, 3, 3], f32, False)],
)
def test_a_near_number_allows_for_rounding_alone(only, three, dtype, fires):
    only(thrice)
    model = load(product("t = Mul(a, b)\n y = Mul(t, c)", three, dtype))
    assert ("Sum" in operators(model)) == fires


@pytest.mark.parametrize(
    ("three", "outputs", "reason"),
    [(3, "y, t", "'t' is also needed elsewhere"), ([[[3]]], "y", "'c' may add axes")],
)
def test_a_declined_match_says_why(only, three, outputs, reason):
    case = product("t = Mul(a, b)\n y = Mul(t, c)", three, outputs=outputs)
    only(thrice)
    assert operators(load(case)) == ["Mul", "Mul"]
    assert optimized(load(case)).declined == (("thrice", "y", reason),)
    check(case)


def test_a_shared_value_stays_for_its_other_readers(only):
    case = product("t = Mul(a, b)\n y = Mul(t, c)", outputs="y, t")
    only(thrice.sharing())
    assert operators(load(case))[-1] == "Sum"
    check(case)


def test_a_reader_of_the_shape_alone_is_no_obstacle(only):
    case = product("t = Mul(a, b)\n s = Shape(t)\n y = Mul(t, c)", outputs="y, s")
    only(thrice)
    assert "Sum" in operators(load(case))
    check(case)


@pytest.mark.parametrize(
    ("body", "left"),
    [("y = Sub(a, a)", ["Mul"]), ("y = Sub(a, b)", ["Sub"]), ("y = Add(a, a)", ["Add"])],
)
def test_a_variable_is_one_value_and_a_new_number_takes_its_dtype(only, body, left):
    only(rewrite(lambda x: (x - x, x * 0)))
    case = product(body, dtype=f16)
    assert operators(load(case)) == left
    check(case)


@pytest.mark.parametrize(
    ("node", "fires"),
    [("ReduceSum(a)", True), ("ReduceSum<keepdims=0>(a)", False), ("ReduceSum(a, axes)", False)],
)
def test_defaults_count_as_attributes_and_nothing_as_an_input(only, node, fires):
    only(rewrite(lambda x: (op.ReduceSum(x, NOTHING, keepdims=1), op.ReduceMean(x) * 6)))
    case = make(17, f"y = {node}", {"a": rand(2, 3)}, {"axes": i64([0])})
    assert ("ReduceMean" in operators(load(case))) == fires
    check(case)


def test_old_broadcasting_is_no_sum(only):
    only(rewrite(lambda x, y: (x + y, op.Sum(x, y))))
    feeds = {"a": rand(3, 3), "b": rand(3)}
    model = load(make(6, "y = Add<broadcast=1, axis=0>(a, b)", feeds))
    np.testing.assert_array_equal(model(feeds)["y"], feeds["a"] + feeds["b"][:, None])


def test_a_pattern_is_found_within_a_branch(only):
    body = """y = If(flag) <then_branch = t () => (float[3] p) { n = Neg(a)\n p = Neg(n) },
        else_branch = e () => (float[3] q) { q = Abs(a) }>"""
    case = make(17, body, {"a": rand(3), "flag": np.array(True)})
    only(rewrite(lambda x: (op.Neg(-x), x)))
    assert "Neg" not in operators(load(case))
    check(case)
