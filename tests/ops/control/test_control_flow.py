from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import DynamicShapeError
from tests.kit import bools, check, f32, i64, load, make, ramp, rand


def primitives(model, feeds):
    return str(jax.make_jaxpr(lambda feeds: model(feeds))(feeds))


def doubling(header, stop="Identity(c)", *, feeds=None, consts=None, collect=False):
    body = f"""
        y{", z" * collect} = Loop({header}, x) <body = b (int64 i, bool c, float[2] s)
                => (bool c2, float[2] s2{", float[2] o" * collect}) {{
            s2 = Mul(s, w)
            total = ReduceSum<keepdims=0>(s2)
            c2 = {stop}
            {"o = Neg(s2)" * collect}
        }}>"""
    consts = {"w": f32([2, 3]), "most": f32(100), **(consts or {})}
    outputs = "float[2] y" + ", float[?, 2] z" * collect
    return make(17, body, {"x": f32([1, 1]), **(feeds or {})}, consts, outputs=outputs)


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize("stop", ["Identity(c)", "Less(total, most)"])
@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(("count", "go"), [(0, True), (9, True), (3, False)])
def test_loop_matches_onnxruntime(count, go, fed, stop, collect):
    controls = {"feeds" if fed else "consts": {"n": i64(count), "go": bools(go)}}
    case = doubling("n, go", stop, collect=collect, **controls)
    check(case, jit=not collect or (not fed and stop == "Identity(c)"))


def test_loop_without_a_condition_ignores_the_bodys():
    case = doubling("n, ", "Less(total, most)", consts={"n": i64(6)})
    check(replace(case, oracle=[f32([64, 729])]), jit=True)


def test_program_does_not_grow_with_the_trip_count():
    cases = [doubling("n, go", consts={"n": i64(n), "go": bools(True)}) for n in (100, 900)]
    short, long = (primitives(load(case), case.feeds) for case in cases)
    assert "scan" in short
    assert len(long) == len(short)


@pytest.mark.parametrize("stop", ["Identity(c)", "Less(total, most)"])
def test_loop_with_a_known_count_has_a_gradient(stop):
    model = load(doubling("n, go", stop, consts={"n": i64(3), "go": bools(True)}))
    grads = jax.grad(lambda p: model.apply(p, f32([1, 1]))["y"].sum())(model.params)
    assert grads["w"].tolist() == [12, 27]


def test_host_loop_compiles_its_body_once():
    feeds = {"n": i64(50), "go": bools(True)}
    case = doubling("n, go", "Less(total, most)", feeds=feeds, collect=True)
    model = load(case)
    assert model(case.feeds)["z"].shape == (5, 2)
    assert model.cache_info().misses == 1
    with pytest.raises(DynamicShapeError, match=r"node 'y' \(Loop"):
        jax.jit(lambda feeds: model(feeds))(case.feeds)


def test_loop_that_slices_by_its_counter_and_appends_to_a_sequence():
    body = """
        empty = SequenceEmpty()
        rows = Loop(n, go, empty) <body = b (int64 i, bool c, seq(float[?, ?]) s)
                => (bool c2, seq(float[?, ?]) s2) {
            c2 = Identity(c)
            start = Unsqueeze(i, zero)
            end = Add(start, one)
            row = Slice(x, start, end)
            e = Exp(row)
            s2 = SequenceInsert(s, e)
        }>
        y = ConcatFromSequence<axis=0>(rows)"""
    consts = {"n": i64(12), "go": bools(True), "zero": i64([0]), "one": i64([1])}
    case = make(17, body, {"x": rand(12, 2)}, consts, outputs="float[12, 2] y")
    check(case, jit=True)
    model = load(case)
    model(case.feeds)
    assert model.cache_info().misses < 12


@pytest.mark.parametrize(("count", "compiled_once"), [(30, True), (31, False)])
def test_slice_that_follows_the_counter_compiles_once_if_its_size_stays(count, compiled_once):
    body = """
        y = Loop(n, go, sum) <body = b (int64 i, bool c, float s) => (bool c2, float s2) {
            c2 = Identity(c)
            start = Unsqueeze(i, zero)
            end = Add(start, two)
            window = Slice(x, start, end, one)
            part = ReduceMax<keepdims=0>(window)
            s2 = Add(s, part)
        }>"""
    consts = {"n": i64(count), "go": bools(True), "sum": f32(0)}
    consts |= {"zero": i64([0]), "one": i64([1]), "two": i64([2])}
    case = make(17, body, {"x": rand(2, 31)}, consts, outputs="float y")
    check(case)
    assert ("scan" in primitives(load(case), case.feeds)) == compiled_once


def test_counter_takes_the_rank_that_the_body_declares():
    body = """
        y = Loop(n, go) <body = b (int64[1] i, bool[1] c) => (bool[1] c2, int64[2] o) {
            c2 = Identity(c)
            o = Concat<axis=0>(i, i)
        }>"""
    check(make(17, body, {}, {"n": i64([3]), "go": bools([True])}, outputs="int64[3, 2] y"))


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_axes=[1], scan_output_axes=[-1]",
        ", scan_input_directions=[1], scan_output_directions=[1]",
    ],
)
def test_scan_matches_onnxruntime(attributes):
    body = f"""
        y, z = Scan(s0, x) <num_scan_inputs=1{attributes},
                body = b (float[3] s, float[3] row) => (float[3] s2, float[3] o) {{
            s2 = Add(s, row)
            o = Mul(s2, w)
        }}>"""
    check(
        make(17, body, {"s0": rand(3), "x": ramp(3, 3)}, {"w": rand(3)}, outputs="y, z"), jit=True
    )


def test_scan_8_honours_each_rows_length():
    body = """
        y, z = Scan(lengths, s0, x) <num_scan_inputs=1, directions=[1],
                body = b (float[2] s, float[2] row) => (float[2] s2, float[2] o) {
            s2 = Add(s, row)
            o = Neg(s2)
        }>"""
    feeds = {"lengths": i64([3, 2]), "s0": f32([[1, 2], [3, 4]]), "x": ramp(2, 3, 2)}
    sums = f32([[[6, 8], [9, 12], [10, 14]], [[12, 14], [19, 22], [0, 0]]])
    check(make(8, body, feeds, outputs="y, z", oracle=[f32([[10, 14], [19, 22]]), -sums]), jit=True)


def branching(other):
    body = f"""
        c = Equal(mode, one)
        y = If(c) <
            then_branch = t () => (float[?] a) {{ a = Neg(x) }},
            else_branch = e () => (float[?] b) {{ b = {other} }}>"""
    return load(make(17, body, {"x": rand(2), "mode": i64(1)}, {"one": i64(1)}))


def test_branches_of_one_shape_share_a_program():
    model = branching("Abs(x)")
    assert [model([1, -2], mode)["y"].tolist() for mode in (1, 0)] == [[-1, 2], [1, 2]]
    assert model.cache_info().misses == 1
    assert "cond" in primitives(model, {"x": rand(2), "mode": np.int32(1)})


def test_branches_of_two_shapes_need_a_pinned_input_under_jit():
    model, x = branching("Concat<axis=0>(x, x)"), jnp.ones(2)
    assert [model(x, mode)["y"].size for mode in (1, 0, 1)] == [2, 4, 2]
    assert jax.jit(lambda x: model(x, mode=0))(x)["y"].size == 4
    with pytest.raises(DynamicShapeError, match=r"node 'y' \(If.*pin 'mode'"):
        jax.jit(lambda x, mode: model(x, mode))(x, 0)
