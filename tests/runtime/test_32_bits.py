"""JAX's default mode, with x64 off: a jitted result is right, or it comes with a warning."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import Onnx2JaxWarning
from tests.kit import (
    I64_MAX,
    I64_MIN,
    assert_matches,
    bools,
    check_in_32_bits,
    expected,
    f32,
    f64,
    i32,
    i64,
    load,
    make,
    node,
    rand,
    u32,
    u64,
)

BIG = 2_000_000_000
CONSTANTS = {
    "zero": i64(0),
    "one": i64(1),
    "two": i64(2),
    "ten": i64(10),
    "top": i64(I64_MAX),
    "bottom": i64(I64_MIN),
    "nearly_bottom": i64(-I64_MAX),
    "unsigned_top": u64(2**64 - 1),
    "eight": u64(8),
    "time": f64(1.7e9),
    "half": f32(0.5),
    "scale": f32(255),
    "table": rand(40, 2),
    "keep": bools([True, False]),
}
LARGE, FLOATS, TIMES = i64([BIG, BIG - 1]), f32([5e9, -7e9]), f64([1.7e9, 1.7e9 + 1])
LOOP = """y = Loop({trips}, , {start}) <body = b (int64 i, bool c, int64 s) => (bool d, int64 t) {{
    t = {step}\n d = Identity(c) }}>"""


def case_of(lines, **feeds):
    body = lines.replace("; ", "\n")
    used = {name: x for name, x in CONSTANTS.items() if name in body}
    return make(18, body, feeds, used, outputs="int64 y" if "Loop" in body else "y")


@pytest.mark.parametrize(
    ("lines", "x"),
    [
        ("y = Add(x, x)", LARGE),
        ("n = Neg(x); y = Sub(n, x)", LARGE),
        ("y = Abs(x)", i64([-(2**31)])),
        ("y = ReduceSum(x)", LARGE),
        ("y = ReduceMean(x)", LARGE),
        ("y = CumSum(x, zero)", LARGE),
        ("y = MatMul(x, x)", LARGE),
        ("y = Pow(x, two)", i64([70000])),
        ("y = Pow(x, half)", i32([46340**2 - 1])),
        ("a = Add(x, x); y = Greater(a, zero)", LARGE),
        ("a = Add(x, x); y = Cast<to=1>(a)", LARGE),
        ("a = Add(x, x); y = Mod(a, ten)", LARGE),
        ("a = Add(x, x); y = Clip(a, zero, ten)", LARGE),
        ('y = BitShift<direction="LEFT">(x, eight)', u64([BIG])),
        ("y = Cast<to=7>(x)", u32([2 * BIG])),
        ("y = Cast<to=13>(x)", i32([-1])),
        ("y = Cast<to=7>(x)", FLOATS),
        ("c = Cast<to=7>(x); y = Cast<to=6>(c)", FLOATS),
        ("c = Cast<to=7>(x); y = ArgMax(c)", f32([5e9, 6e9])),
        ("y = Greater(x, time)", TIMES),
        ("y = ArgMax(x)", TIMES),
        ("y = Cast<to=6>(x)", TIMES),
        ("y = Cast<to=9>(x)", f64([1e-60])),
        ("y = Add(x, bottom)", i64([1])),
        ("y = BitwiseAnd(x, top)", i64([-1])),
        ("w = Where(keep, x, top); y = Cast<to=1>(w)", i64([1, 2])),
        ("w = Where(keep, x, top); y = Cast<to=6>(w)", i64([1, 2])),
        (LOOP.format(trips="ten", start="zero", step="Add(s, x)"), i64(BIG)),
        (LOOP.format(trips="x", start="one", step="Mul(s, two)"), i64(40)),
    ],
)
def test_result_that_32_bits_change_comes_with_a_warning(lines, x):
    model = load(case_of(lines, x=x))
    with pytest.warns(Onnx2JaxWarning, match=r"node '\w+'.*jax.enable_x64"):
        jax.eval_shape(lambda x: model(x), x)


@pytest.mark.parametrize(
    ("lines", "feeds"),
    [
        ("a = Mul(x, two); b = Add(a, one); y = Gather(table, b)", {"x": i64([3, 4])}),
        ("g = Gather(table, x); a = Add(x, x); c = Cast<to=1>(a); y = Mul(g, c)", {"x": i64([3])}),
        ("c = Cast<to=7>(x); y = Gather(table, c)", {"x": f32([3.5])}),
        ("e = Equal(x, one); c = Cast<to=7>(e); y = CumSum(c, zero)", {"x": i64([1, BIG])}),
        ("a = ArgMax(x); y = Mul(a, ten)", {"x": rand(5)}),
        ("s = CumSum(mask, zero); p = Sub(s, one); y = Mul(p, mask)", {"mask": i64([0, 1, 1])}),
        ("s = ReduceSum(padMask); y = Cast<to=1>(s)", {"padMask": i64([0, 1, 1])}),
        ("y = Add(input_ids, two)", {"input_ids": i64([50000])}),
        ("a = Mul(lengths, ten); y = Div(a, two)", {"lengths": i64([16000])}),
        ("c = Cast<to=7>(x); y = Clip(c, zero, ten)", {"x": FLOATS}),
        ("c = Cast<to=7>(x); y = Less(c, ten)", {"x": FLOATS}),
        ("s = Sigmoid(x); m = Mul(s, scale); y = Cast<to=7>(m)", {"x": FLOATS}),
        ("a = Mul(x, x); y = Cast<to=6>(a)", {"x": LARGE}),
        ("a = Mul(x, x); y = BitwiseAnd(a, ten)", {"x": LARGE}),
        ("y = Mod(x, ten)", {"x": LARGE}),
        ("y = Cast<to=1>(x)", {"x": TIMES}),
        ("y = Clip(x, nearly_bottom, top)", {"x": LARGE}),
        ("y = Min(x, unsigned_top)", {"x": u64([2 * BIG])}),
        ("y = Less(x, top)", {"x": LARGE}),
        ("y = Where(keep, x, top)", {"x": LARGE}),
        ("w = Where(keep, x, bottom); y = ArgMax(w)", {"x": -LARGE}),
        (LOOP.format(trips="x", start="zero", step="Add(s, one)"), {"x": i64(5)}),
    ],
)
def test_ids_masks_indices_and_open_ends_are_right_and_quiet(lines, feeds):
    case = case_of(lines, **feeds)
    assert check_in_32_bits(case, load(case), expected(case))


@pytest.mark.parametrize("line", ["y = Add(ids, ids)", "y = Mul(ids, two)"])
def test_ids_may_be_large(line):
    with pytest.warns(Onnx2JaxWarning, match="jax.enable_x64"):
        jax.eval_shape(load(case_of(line, ids=LARGE)).__call__, LARGE)


def test_large_constant_may_hold_fill_values():
    fills = np.where(np.arange(2000) % 2, I64_MAX, 3)
    case = make(18, "y = Min(x, fills)", {"x": np.arange(2000)}, {"fills": fills})
    assert check_in_32_bits(case, load(case), expected(case))


def test_sum_warns_once_it_is_long_enough_to_overflow():
    body = "c = Cast<to=7>(x)\n y = ReduceSum(c)"
    model = load(make(18, body, {"x": np.zeros(1, np.int16)}, dims={"x": ["n"]}))
    jax.eval_shape(lambda x: model(x), np.zeros(1000, np.int16))
    with pytest.warns(Onnx2JaxWarning, match="ReduceSum"):
        jax.eval_shape(lambda x: model(x), np.zeros(100_000, np.int16))


def test_random_integer_programs_are_right_or_warn():
    choose, quiet = random.Random(0).choice, 0
    steps = [op + "({a}, {b})" for op in ("Add", "Sub", "Mul", "Min", "Max", "BitwiseOr")]
    steps += [op + "({a}, ten)" for op in ("Div", "Mod", "Min", "Max", "BitwiseAnd")]
    steps += ["Neg({a})", "Abs({a})", "Clip({a}, zero, ten)", "Max({a}, bottom)"]
    steps += ["Where(keep, {a}, {b})", "Where(keep, {a}, top)"]
    feeds = {"x": i64([BIG, -(2**31)]), "f": f32([-3e9, 5e9])}
    for _ in range(40):
        names, lines = ["x", choose(["x", "c"])], ["c = Cast<to=7>(f)"]
        for name in ("p", "q", "y"):
            lines.append(f"{name} = {choose(steps).format(a=names[-1], b=choose(names))}")
            names.append(name)
        case = case_of("; ".join(lines), **feeds)
        case.oracle = "reference"
        quiet += check_in_32_bits(case, load(case), expected(case))
    assert quiet >= 5


def svm():
    return node(
        "ai.onnx.ml.SVMClassifier",
        {"x": rand(4, 2)},
        outputs="int64[4] label, float[4,3] y",
        case={"atol": 1e-3},
        kernel_type="RBF",
        kernel_params=[0.5, 0.0, 3.0],
        classlabels_ints=[0, 1, 2],
        vectors_per_class=[1, 1, 1],
        support_vectors=rand(6).tolist(),
        coefficients=rand(6, seed=1).tolist(),
        rho=rand(3, seed=2).tolist(),
        prob_a=[-2.0] * 3,
        prob_b=[0.1] * 3,
    )


def lookup():
    return make(18, "y = Gather(x, at)", {"x": rand(5, 2)}, {"at": i64([3, -1, 0])})


@pytest.mark.parametrize("build", [svm, lookup])
@pytest.mark.parametrize("jit_first", [False, True])
def test_one_model_works_directly_and_under_jit_in_either_order(build, jit_first):
    case = build()
    model, want = load(case), expected(case)
    if not jit_first:
        model(case.feeds)
    assert check_in_32_bits(case, model, want)
    assert_matches(case, list(model(case.feeds).values()), want)


def test_array_that_the_callers_jit_holds_also_serves_a_direct_call():
    ids = i64([3, 1, 2])
    model = load(case_of("y = Gather(table, ids)", ids=ids))
    own = jax.jit(lambda x: x + ids)
    own(jnp.ones(3, int))
    for _ in range(2):
        np.testing.assert_array_equal(model(ids)["y"], CONSTANTS["table"][ids])
    assert jax.jit(lambda x: x)(ids).dtype == np.int32


def test_jit_may_close_over_jax_arrays_for_64_bit_inputs():
    case = node("Gather", {"table": rand(4, 2), "ids": i64([3, 0])})
    model, ids = load(case), jnp.array([3, 0])
    y = jax.jit(lambda table: model(table, ids)["y"])(rand(4, 2))
    np.testing.assert_array_equal(y, rand(4, 2)[[3, 0]])
