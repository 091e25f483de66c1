"""Padding never does much worse than an exact program: in memory, in work or in compiles."""

import math
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import DynamicShapeError, Onnx2JaxWarning, OperatorError
from onnx2jax.padding import Cost, Padder
from onnx2jax.runtime.buckets import compiling
from tests.kit import I64_MAX, assert_matches, bools, expected, f32, i32, i64, load, make, rand
from tests.runtime.test_buckets import centred, feed

IMAGE = {"x": [1, 3, "height", "width"]}


@pytest.fixture
def traces(monkeypatch):
    found, interpret = [], Padder.interpret
    monkeypatch.setattr(
        Padder, "interpret", lambda *a, **k: found.append(a[0]) or interpret(*a, **k)
    )
    return found


def tolerate(monkeypatch, elements, multiplications):
    """Lower what padding may cost in any call, so that small arrays can exceed it."""
    monkeypatch.setattr(compiling, "tolerance", lambda _: Cost(elements, elements, multiplications))


def stream(case, *shapes, **options):
    model = load(case, **options)
    for shape in shapes:
        call = replace(case, feeds=dict.fromkeys(case.feeds, rand(*shape)))
        assert_matches(call, list(model(call.feeds).values()), expected(call))
    return model


def test_resizing_the_short_side_gets_room_for_usual_images(xla):
    body = """r = Resize<mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_smaller">(
        x, "", "", side)
        y = CenterCropPad<axes=[2, 3]>(r, crop)"""
    consts = {"side": i64([32, 32]), "crop": i64([28, 28])}
    case = make(18, body, {"x": rand(1, 3, 8, 8)}, consts, dims=IMAGE, atol=1e-3)
    sides = [(48, 64), (37, 50), (42, 64), (64, 50), (60, 60), (4, 64)]
    model = stream(case, *((1, 3, *x) for x in sides))
    assert max(run.largest for run in xla.runs[:3]) <= 3 * 64 * 64
    assert xla.compiles(model) == (2, 2)  # the strip needs its own


def test_a_margin_that_varies_needs_no_array_wider_than_the_result(xla):
    case = make(
        18, "y = CenterCropPad(x, to)", {"x": rand(3)}, {"to": i64([40])}, dims={"x": ["n"]}
    )
    stream(case, (50,), (7,), (40,), buckets={"n": [64]})
    assert [run.largest for run in xla.runs] == [64] * 3


def test_a_size_that_peaks_within_the_bucket_gets_room_for_usual_calls(xla):
    body = """s = Shape(x)\n square = Mul(s, s)\n n = Div(many, square)\n z = Expand(one, n)
        y = CumSum(z, zero)"""
    consts = {"many": i64([2**31]), "one": f32(1), "zero": i64(0)}
    case = make(17, body, {"x": rand(3)}, consts, dims={"x": ["n"]})
    stream(case, (1000,), (990,), shapes="padded")
    assert len(xla.runs) == 2
    assert all(run.largest < 10_000 for run in xla.runs)


def test_a_huge_bucket_does_not_take_a_tiny_call(xla):
    body = "t = Transpose(x)\n s = Sub(x, t)\n a = Abs(s)\n y = ReduceMax(a)"
    case = make(17, body, {"x": rand(3, 1)}, dims={"x": ["n", 1]})
    stream(case, (4000, 1), (2500, 1), (30, 1), (20, 1), shapes="padded")
    assert xla.shapes == [(4096, 1), (4096, 1), (32, 1), (32, 1)]


@pytest.mark.parametrize(
    ("body", "shape", "dims", "bucket"),
    [
        pytest.param("y = Relu(x)", (33, 34, 35), "abc", (48, 48, 48), id="several-axes"),
        pytest.param("y = MatMul(x, x)", (33, 33), "nn", (48, 48), id="cubic"),
        pytest.param('y = Einsum<equation="ij,jk">(x, x)', (33, 33), "nn", (48, 48), id="einsum"),
        pytest.param("y = Relu(x)", (5, 5, 5, 5), "abcd", None, id="exact"),
    ],
)
def test_a_costly_bucket_gives_way(body, shape, dims, bucket, traces, monkeypatch, xla):
    tolerate(monkeypatch, 0, 0)
    case = make(17, body, {"x": rand(*shape)}, dims={"x": [*dims]}, atol=1e-5)
    model = stream(case, shape, shapes="padded")
    assert xla.shapes == ([bucket] if bucket else [])
    assert model.cache_info().misses == 1
    traces.clear()
    model(rand(*shape[:-1], shape[-1] + (dims != "nn")))
    assert not traces  # the refusal is remembered


def in_a_loop(limit, condition="Identity(c)"):
    return f"""y = Loop<body = b (int64 i, bool c, float[] a) => (bool c2, float[] a2) {{
        m = ReduceMax<keepdims=0>(a)\n c2 = {condition}\n a2 = Tanh(a) }}>({limit}, go, x)"""


@pytest.mark.parametrize(
    ("body", "consts", "large", "small"),
    [
        pytest.param(
            "y = LSTM<hidden_size=32>(x, w, r)",
            {"w": rand(1, 128, 2), "r": rand(1, 128, 32)},
            (16, 16, 2),
            (2, 2, 2),
            id="recurrent",
        ),
        pytest.param("y = Conv(x, w)", {"w": rand(40, 20, 7)}, (8, 20, 32), (1, 20, 8), id="conv"),
        pytest.param(
            "y = ConvTranspose(x, w)", {"w": rand(20, 40, 7)}, (8, 20, 32), (1, 20, 8), id="upconv"
        ),
        pytest.param(in_a_loop("n"), {"n": i64(200), "go": bools(True)}, (512,), (9,), id="loop"),
        pytest.param(
            in_a_loop('""', "Greater(m, least)"),
            {"least": f32(0.3), "go": bools(True)},
            (512,),
            (9,),
            id="while",
        ),
        pytest.param(
            'y = Resize<mode="cubic", antialias=1>(x, "", by)',
            {"by": f32([1, 1 / 16])},
            (32, 256),
            (2, 32),
            id="resize",
        ),
    ],
)
def test_work_that_no_tensor_shows_is_weighed(body, consts, large, small, monkeypatch, xla):
    tolerate(monkeypatch, 20_000, 500_000)
    dims = {
        "x": [a if a == b else f"d{i}" for i, (a, b) in enumerate(zip(large, small, strict=True))]
    }
    case = make(18, body, {"x": rand(*large)}, consts, dims=dims, atol=1e-3)
    stream(case, large, small, shapes="padded")
    first, second = map(math.prod, xla.shapes)
    assert second * 16 <= first


def test_what_a_loop_reads_from_outside_is_counted_once(traces):
    body = """y = Loop<body = b (int64 i, bool c, float[] a) => (bool c2, float[] a2) {
        c2 = Identity(c)\n row = Gather(x, i)\n a2 = Add(a, row) }>(n, go, first)"""
    consts = {"n": i64(100), "go": bools(True), "zero": i64(0)}
    body, dims = f"first = Gather(x, zero)\n {body}", {"x": [100, "w"]}
    case = make(17, body, {"x": rand(100, 8)}, consts, dims=dims, atol=1e-4)
    stream(case, (100, 8), shapes="padded")
    [padder] = traces
    assert 2 * 100 * 8 <= padder.formulas.padded_cost.elements <= 10 * 100 * 8


def test_a_padded_filter_is_traced_for_no_particular_width(xla):
    body = 'y = Resize<mode="linear", antialias=1>(x, "", "", to)'
    case = make(18, body, {"x": rand(1, 3)}, {"to": i64([1, 4])}, dims={"x": [1, "n"]}, atol=1e-5)
    with mock.patch.object(jnp, "take", wraps=jnp.take) as take:
        model = stream(case, (1, 128), (1, 3), (1, 4), (1, 37), buckets={"n": [128]})
    assert xla.compiles(model) == (0, 1)
    assert take.call_count < 8  # the widest has 64 taps


def test_a_padded_input_is_aligned_so_that_jax_need_not_copy_it(xla):
    feed(centred(buckets={"n": [300_000]}), 5, 70, 900, 299_999)
    assert [run.inputs[0].ctypes.data % 64 for run in xla.runs] == [0] * 4


def test_buckets_that_the_user_asks_for_are_never_too_costly(monkeypatch, xla):
    tolerate(monkeypatch, 0, 0)
    feed(centred(buckets={"n": [64]}), 3)
    model = load(make(17, "y = MatMul(x, x)", {"x": rand(2, 2)}, dims={"x": ["n", "n"]}))
    model.warmup(rand(2, 2), ranges={"n": range(33, 65)})
    model(rand(33, 33))
    assert xla.shapes == [(64,), (64, 64)]


def test_sorted_images_are_padded_like_shuffled_ones(xla):
    model = load(make(17, "y = Relu(x)", {"x": rand(1, 3, 2, 2)}, dims=IMAGE))
    for side in (300, 340, 380, 420, 700, 704):
        model(np.zeros((1, 3, side, side + 8), np.float32))
    assert xla.shapes[-2:] == [(1, 3, 768, 768)] * 2


def test_only_the_size_that_grows_gets_room_ahead(xla):
    case = make(17, "y = Softmax(x)", {"x": rand(2, 2)}, dims={"x": ["batch", "past"]})
    stream(case, (9, 2), *((8, past) for past in range(12, 18)))
    assert xla.shapes[-1] == (8, 32)


def test_a_large_growing_cache_compiles_once_for_each_doubling(xla):
    body = "k = Concat<axis=0>(past, new)\n m = Mul(k, mask)\n y = ReduceSum(m)"
    feeds = {"past": rand(1, 4096), "new": rand(1, 4096), "mask": rand(2, 1)}
    model = load(make(17, body, feeds, dims={"past": ["p", 4096], "mask": ["t", 1]}))
    for past in [*range(120, 132), *range(188, 196), *range(254, 260), 511]:
        model(np.zeros((past, 4096), np.float32), feeds["new"], rand(past + 1, 1))
    assert [*dict.fromkeys(rows for rows, _ in xla.shapes)] == [128, 256, 512]


def test_a_new_size_in_each_layer_is_padded_only_once_that_pays(traces, xla):
    steps = (f"t{i} = Tanh(x{i})\n x{i + 1} = Concat<axis=0>(t{i}, row)" for i in range(24))
    consts, dims = {"row": rand(1)}, {"x0": ["n"]}
    case = make(17, "\n".join(steps), {"x0": rand(3)}, consts, outputs="x24", dims=dims, atol=1e-5)
    model = stream(case, (20,), (30,), (21,), (29,))
    assert (xla.compiles(model), len(traces)) == ((4, 0), 1)
    model(rand(22))
    assert xla.compiles(model) == (4, 1)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        pytest.param("f = Reshape(x, all)\n y = Slice(f, one, end)", 65, id="long-axis"),
        pytest.param("y = ReduceMean(x)", 129, id="count"),
    ],
)
def test_what_32_bits_cannot_count_is_not_padded(body, rows, xla):
    consts = {"all": i64([-1]), "one": i64([1]), "end": i64([I64_MAX])}
    model = load(
        make(17, body, {"x": rand(1, 1)}, consts, dims={"x": ["n", 2**24]}),
        shapes="padded",
        limits={"tensor_bytes": 2**40},
    )
    model.warmup(jax.ShapeDtypeStruct((rows, 2**24), np.float32))
    assert xla.compiles(model) == (1, 0)


def test_a_computed_slice_of_an_axis_beyond_32_bits_is_refused_under_jit():
    body = "s = Slice(x, start, end)\n y = ReduceMax(s)"
    feeds = {"x": np.zeros(1, np.uint8), "start": i64([1])}
    model = load(make(18, body, feeds, {"end": i64([I64_MAX])}, dims={"x": ["n"]}))
    with pytest.raises(DynamicShapeError):
        jax.eval_shape(model, jax.ShapeDtypeStruct((2**30 + 8,), np.uint8), i32([1]))


@pytest.mark.parametrize("fmod", [0, 1])
def test_the_remainder_of_a_number_without_a_lower_bound(fmod):
    body = f"""m = Min(n, most)\n k = Mod<fmod={fmod}>(m, five)\n s = Slice(x, zero, k)
        y = ReduceSum(s)"""
    consts = {"most": i32([8]), "five": i32([5]), "zero": i32([0])}
    case = make(17, body, {"x": rand(8), "n": i32([-2_000_000_002])}, consts)
    model = load(case)
    assert_matches(case, list(jax.jit(lambda x: model(x))(case.feeds).values()), expected(case))


def test_a_bucket_over_a_limit_gives_way_in_silence(xla):
    feed(centred(shapes="padded", limits={"tensor_bytes": 4 * 50}), 40)
    assert xla.shapes == [(48,)]


def test_a_padded_trace_that_fails_is_remembered_and_reported_once(monkeypatch):
    model, tried = centred(), []
    monkeypatch.setattr(Padder, "interpret", lambda *_, **__: tried.append(1) or {}["lost"])
    with pytest.warns(Onnx2JaxWarning, match="padded program failed.*KeyError: 'lost'") as caught:
        feed(model, 9, 16, 12, 10, 11, 20, 40, 70)
    assert (len(caught), len(tried)) == (1, 2)


def test_a_call_that_the_exact_program_refuses_too_is_no_failure(xla):
    model = load(
        make(17, "y = Reshape(x, to)", {"x": rand(2)}, {"to": i64([2, -1])}, dims={"x": ["n"]}),
        shapes="padded",
    )
    for size in (7, 13, 25):
        with pytest.raises(OperatorError):
            model(rand(size))
    model(rand(6))
    assert xla.shapes == [(8,)]


def test_the_exact_program_answers_if_the_padded_one_runs_out_of_memory(xla):
    def fail():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    xla.before_run = fail
    with pytest.warns(Onnx2JaxWarning, match="RESOURCE_EXHAUSTED"):
        feed(centred(shapes="padded"), 7, 6)
