"""A body or a branch that never runs cannot fail. One that runs and is wrong raises."""

import jax
import numpy as np
import pytest

from onnx2jax import DynamicShapeError, OperatorError
from tests.kit import bools, check, f32, i64, load, make, rand

# Each gives `row`, and fails on an `x` without rows.
FAULTS = pytest.mark.parametrize(
    "fault",
    [
        pytest.param("row = Gather(x, i)", id="moving-index"),
        pytest.param("row = Gather(x, zero)", id="fixed-index"),
        pytest.param("row = Reshape(x, three)", id="reshape"),
    ],
)
CONSTS = {"zero": i64(0), "three": i64([3]), "start": f32([1, 2, 3])}


def loop(header, fault="row = Reshape(x, three)", *, collect="", before="", **controls):
    body = f"""
        {before}
        y{", z" * bool(collect)} = Loop({header}, start) <body = b (int64 i, bool c, float[3] t)
                => (bool c2, float[3] t2{f", {collect} row" * bool(collect)}) {{
            {fault}
            t2 = Add(t, row)
            c2 = Identity(c)
        }}>"""
    feeds = {"x": rand(0, 3), **controls.get("feeds", {})}
    outputs = "float[3] y" + ", float[?, ?] z" * bool(collect)
    consts = CONSTS | controls.get("consts", {})
    return make(17, body, feeds, consts, dims={"x": ["n", 3]}, outputs=outputs)


def jitted(case):
    model = load(case)
    return jax.block_until_ready(jax.jit(lambda feeds: model(feeds))(case.feeds))


@FAULTS
@pytest.mark.parametrize("collect", ["", "float[3]"])
def test_loop_over_the_rows_of_an_empty_tensor(fault, collect):
    before = "s = Shape(x)\n n = Gather(s, zero)"
    check(loop("n, ", fault, collect=collect, before=before), jit=True)


@pytest.mark.parametrize("collect", ["", "float[3]"])
@pytest.mark.parametrize("fed", ["", "n", "go", "n go"])
@pytest.mark.parametrize(("count", "go"), [(0, True), (-1, True), (2, False)])
def test_loop_that_never_starts(count, go, fed, collect):
    controls = {"n": i64(count), "go": bools(go)}
    feeds = {name: controls.pop(name) for name in fed.split()}
    check(loop("n, go", collect=collect, feeds=feeds, consts=controls), jit=not (collect and fed))


def test_empty_output_has_the_shape_that_the_body_would_give():
    case = loop("zero, ", "row = Gather(x, i)", collect="float[?]")
    case.oracle = [CONSTS["start"], rand(0, 3)]
    check(case, jit=True)


def test_empty_output_of_a_body_that_no_input_suits_has_its_declared_shape():
    case = loop("zero, ", "row = Gather(start, far)", collect="float", consts={"far": i64(7)})
    case.oracle = [CONSTS["start"], rand(0)]
    check(case, jit=True)


@pytest.mark.parametrize("fed", [False, True])
def test_loop_that_starts_and_is_wrong_raises(fed):
    case = loop("n, go", **{"feeds" if fed else "consts": {"n": i64(2), "go": bools(True)}})
    with pytest.raises(OperatorError, match=r"node 'row' \(Reshape"):
        load(case)(case.feeds)
    with pytest.raises(Exception, match=r"node 'row' \(Reshape"):
        jitted(case)


@FAULTS
@pytest.mark.parametrize(("opset", "batch"), [(8, (1,)), (17, ())])
def test_scan_of_no_steps(fault, opset, batch):
    body = f"""
        y, z = Scan({'"", ' * len(batch)}first, steps) <num_scan_inputs=1,
                body = b (float[3] t, int64 i) => (float[3] t2, float[3] row) {{
            {fault}
            t2 = Add(t, row)
        }}>"""
    feeds = {"x": rand(0, 3), "first": rand(*batch, 3), "steps": np.zeros((*batch, 0), np.int64)}
    oracle = [feeds["first"], rand(*batch, 0, 3)]
    check(make(opset, body, feeds, CONSTS, outputs="y, z", oracle=oracle), jit=True)


def test_map_over_an_empty_sequence():
    body = """
        s = SequenceEmpty()
        m = SequenceMap(s) <body = b (float[3] p) => (float[3] q) { q = Reshape(x, three) }>
        y = SequenceLength(m)"""
    check(make(17, body, {"x": rand(0, 3)}, CONSTS, oracle=[i64(0)]), jit=True)


def branching(wrong_first, score):
    """The wrong branch runs if `score` is negative."""
    wrong, right = "{ a = Gather(x, zero) }", "{ a = Mul(start, score) }"
    first, second = (wrong, right) if wrong_first else (right, wrong)
    body = f"""
        c = {"Less" if wrong_first else "Greater"}(score, level)
        y = If(c) <then_branch = t () => (float[3] a) {first},
                   else_branch = e () => (float[3] a) {second}>"""
    feeds, consts = {"x": rand(0, 3), "score": f32(score)}, CONSTS | {"level": f32(0)}
    return make(17, body, feeds, consts, dims={"x": ["n", 3]}, outputs="float[3] y")


@pytest.mark.parametrize("wrong_first", [False, True])
def test_wrong_branch_fails_only_if_it_is_taken(wrong_first):
    check(branching(wrong_first, 2), jit=True)
    case = branching(wrong_first, -2)
    with pytest.raises(OperatorError, match=r"\(Gather"):
        load(case)(case.feeds)
    with pytest.raises(Exception, match=r"\(Gather"):
        jitted(case)


def test_wrong_branch_under_grad_and_vmap():
    model = load(branching(True, 2))

    def total(score):
        return model(rand(0, 3), score)["y"].sum()

    assert jax.vmap(jax.grad(total))(f32([1, 2])).tolist() == [6, 6]
    for transformed, score in ((jax.vmap(total), [1, -2]), (jax.jit(jax.grad(total)), -2)):
        with pytest.raises(Exception, match=r"\(Gather"):
            jax.block_until_ready(transformed(f32(score)))


def test_pinned_condition_needs_no_callback():
    model = load(branching(True, 2))
    assert "callback" not in str(jax.make_jaxpr(lambda x: model(x, f32(2)))(rand(0, 3)))


def test_export_refuses_a_branch_that_would_fail():
    with pytest.raises(DynamicShapeError, match=r"node 'y' \(If"):
        load(branching(True, 2)).export(dims={"n": 0})
