"""Long sequences and nodes with many inputs: the values stay right, and the costs stay linear."""

import sys
from unittest import mock

import jax
import numpy as np
import pytest

from onnx2jax import OperatorError
from onnx2jax.kernels import concat_split
from onnx2jax.runtime import tracing
from onnx2jax.runtime.program import Program
from tests.kit import assert_matches, bools, check, expected, f32, i64, load, make, rand

MANY = concat_split.FEW + 6
ROWS = "seq(float[4])"
SPLIT = "q = SplitToSequence<keepdims=0>(x)"
STACK = "y = ConcatFromSequence<axis=0, new_axis=1>(s)"


def over_rows(body, rows):
    consts = {"zero": i64(0), "one": i64(1), "go": bools(True)}
    body = f"shape = Shape(x)\n n = Gather(shape, zero)\n {body}"
    return make(17, body, {"x": rand(rows, 4)}, consts, dims={"x": ["rows", 4]}, atol=1e-5)


def loop(kind, initial, body):
    head = f"b (int64 i, bool c, {kind} a) => (bool c2, {kind} a2)"
    return f"s = Loop<body = {head} {{ c2 = Identity(c)\n {body} }}>(n, go, {initial})"


APPEND = "r = Gather(x, i)\n h = Tanh(r)\n a2 = SequenceInsert(a, h)"
READ = "r = SequenceAt(q, i)\n t = Tanh(r)\n a2 = Add(a, t)"
REPLACE = """r = SequenceAt(a, i)\n h = Tanh(r)\n e = SequenceErase(a, i)
    u = SequenceInsert(e, h, i)\n a2 = Identity(u)"""
RECUR = """k = SequenceLength(a)\n at = Sub(k, one)\n r = SequenceAt(a, at)\n h = Tanh(r)
    a2 = SequenceInsert(a, h)"""
LOOPS = {
    "append": f"none = SequenceEmpty()\n {loop(ROWS, 'none', APPEND)}\n {STACK}",
    "read": f"{SPLIT}\n f = Gather(x, zero)\n {loop('float[4]', 'f', READ)}\n y = Identity(s)",
    "replace": f"{SPLIT}\n {loop(ROWS, 'q', REPLACE)}\n {STACK}",
    "recur": f"f = Gather(x, zero)\n q = SequenceConstruct(f)\n {loop(ROWS, 'q', RECUR)}\n {STACK}",
}


def python_calls(function, *arguments):
    count, previous = 0, sys.getprofile()

    def counted(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(counted)
    try:
        function(*arguments)
    finally:
        sys.setprofile(previous)
    return count


def steps(jaxpr):
    for step in jaxpr.eqns:
        yield step
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from steps(inner)


def traced(function, *arguments):
    return [*steps(jax.make_jaxpr(function)(*arguments).jaxpr)]


OPTIONAL = LOOPS["append"].replace(
    "a2 = SequenceInsert(a, h)",
    "o = Optional(a)\n e = OptionalGetElement(o)\n a2 = SequenceInsert(e, h)",
)


@pytest.mark.parametrize("body", [*LOOPS.values(), OPTIONAL], ids=[*LOOPS, "optional"])
def test_a_loop_over_a_sequence_takes_linear_time(body):
    model, calls = load(over_rows(body, 1)), []
    for rows in (10, 100):
        case = over_rows(body, rows)
        assert_matches(case, list(model(case.feeds).values()), expected(case))
        calls.append(python_calls(model, case.feeds))
    assert calls[1] < 11 * calls[0]


@pytest.mark.parametrize("name", ["append", "carry"])
def test_a_loop_on_the_host_copies_a_large_input_once(name, monkeypatch):
    carry = f"""none = SequenceEmpty()
        s, last = Loop<body = b (int64 i, bool c, {ROWS} a, float[] kept)
            => (bool c2, {ROWS} a2, float[] kept) {{
            c2 = Identity(c)\n {APPEND.replace("(x,", "(kept,")} }}>(n, go, none, x)\n {STACK}"""
    case, given, run = over_rows(LOOPS.get(name, carry), 300), [], Program.run
    monkeypatch.setattr(Program, "run", lambda *a: given.extend(a[2]) or run(*a))
    model = load(case, shapes="exact")
    for _ in range(2):
        given.clear()
        y = np.asarray(model(case.feeds)["y"])
        np.testing.assert_allclose(y, np.tanh(case.feeds["x"]), atol=1e-5)
        whole = [x for x in given if x.shape == (300, 4)]
        assert len(whole) >= 300
        assert sum(isinstance(x, np.ndarray) for x in whole) <= 1
        assert len({*map(id, whole)}) <= 2
        case.feeds["x"] += 1  # the copy must not outlive the call


@pytest.mark.parametrize("dims", [[2 * MANY, 3], [2 * MANY, "b"], ["a", "b"]], ids=str)
def test_rows_gathered_by_constants_are_split(dims):
    rows = "\n".join(f"a{i} = Gather(x, i{i})\n t{i} = Tanh(a{i})" for i in range(MANY))
    body = f"{rows}\n y = Concat<axis=0>({', '.join(f't{i}' for i in range(MANY))})"
    consts = {f"i{i}": i64([2 * i, 2 * i + 1][: 1 + i % 2]) for i in range(MANY)}
    case = make(17, body, {"x": rand(2 * MANY, 3)}, consts, dims={"x": dims}, atol=1e-5)
    with mock.patch.object(tracing, "cse_and_dce", wraps=tracing.cse_and_dce) as cse_and_dce:
        y = load(case, shapes="padded")(case.feeds)
    assert_matches(case, list(y.values()), expected(case))
    names = {x.primitive.name for call in cse_and_dce.call_args_list for x in steps(call.args[0])}
    assert "tanh" in names
    assert "gather" not in names


@pytest.mark.parametrize("indices", [[-2, -1], [-1, 0], [[1, 2], [3, 4]], [1, -3], [2, 1], [4]])
def test_constant_indices_that_may_be_a_run(indices):
    consts, dims = {"i": i64(indices)}, {"x": [2, "n"]}
    case = make(17, "y = Gather<axis=1>(x, i)", {"x": rand(2, 5)}, consts, dims=dims)
    for shapes in ("exact", "padded"):
        y = load(case, shapes=shapes)(case.feeds)["y"]
        np.testing.assert_array_equal(y, np.take(case.feeds["x"], indices, 1))


def test_a_constant_index_in_the_padding_is_refused():
    case = make(17, "y = Gather(x, i)", {"x": rand(8)}, {"i": i64([6])}, dims={"x": ["n"]})
    model = load(case, shapes="padded")
    model(rand(8))
    with pytest.raises(OperatorError, match="index 6 is outside an axis of size 6"):
        model(rand(6))


def test_a_wide_antialiasing_filter_is_not_written_out():
    body = 'y = Resize<mode="linear", antialias=1>(x, "", by)'
    case = make(18, body, {"x": rand(2, 512)}, {"by": f32([1, 1 / 128])}, atol=1e-5)
    model, x = load(case), case.feeds["x"]
    assert_matches(case, list(model(x).values()), expected(case))
    assert len(traced(lambda x: model(x), x)) < 60
    y, back = jax.vjp(lambda x: model(x)["y"], x)
    np.testing.assert_allclose((back(y)[0] * x).sum(), (y * y).sum(), 1e-4)  # it is linear


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_under_jit_passes_no_whole_sequence_to_its_body(name):
    case = over_rows(LOOPS[name], 12)
    model = load(case)
    assert sum(len(step.invars) > 6 for step in traced(lambda x: model(x), case.feeds)) <= 2
    assert_matches(case, list(jax.jit(lambda x: model(x))(case.feeds).values()), expected(case))


def mapped(rows, split=SPLIT):
    body = """s, shapes = SequenceMap<body = b (float[] r, float[] all) => (float[] h, int64[] z) {
        m = ReduceMean<keepdims=0>(all)\n t = Tanh(r)\n h = Add(t, m)\n z = Shape(r) }>(q, x)
        j = ConcatFromSequence<axis=0>(s)\n to = SequenceAt(shapes, one)\n e = Expand(one, to)
        f = Cast<to=1>(e)\n g = ReduceSum<keepdims=0>(f)\n y = Mul(j, g)"""
    return over_rows(f"{split}\n {body}", rows)


def test_a_long_sequence_map_traces_its_body_once():
    case = mapped(MANY)
    model = load(case)
    assert (
        sum(step.primitive.name == "tanh" for step in traced(lambda x: model(x), case.feeds)) == 1
    )
    check(case, jit=True)


@pytest.mark.parametrize("split", [SPLIT, "two = Add(one, one)\n q = SplitToSequence(x, two)"])
def test_a_long_sequence_needs_no_compile_for_its_items(split, monkeypatch):
    lengths, cse_and_dce = [], tracing.cse_and_dce
    monkeypatch.setattr(
        tracing, "cse_and_dce", lambda x: lengths.append(len(x.eqns)) or cse_and_dce(x)
    )
    case = mapped(401, split)
    model = load(case)
    assert_matches(case, list(model(case.feeds).values()), expected(case))
    assert sum(lengths) < 400


def each(text, count, separator="\n"):
    return separator.join(text.format(i=i) for i in range(count))


def rejoined(parts, operator="Concat<axis=1>", count=MANY, **options):
    body = (
        f"{parts}\n {each('t{i} = Neg(g{i})', count)}\n y = {operator}({each('t{i}', count, ', ')})"
    )
    consts = {f"k{i}": i64(i) for i in range(count)} | {f"v{i}": i64([i]) for i in range(count + 1)}
    return make(17, body, {"x": rand(count, 2, 3)}, consts, **options)


SPLIT_UP = f"{each('g{i}', MANY, ', ')} = Split(x)"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(rejoined(SPLIT_UP), id="split"),
        pytest.param(rejoined(each("g{i} = Gather(x, k{i})", MANY)), id="gather"),
        pytest.param(
            rejoined("\n".join(f"g{i} = Slice(x, v{i}, v{i + 1})" for i in range(MANY))), id="slice"
        ),
        pytest.param(rejoined(SPLIT_UP, "Max"), id="max"),
    ],
)
def test_many_pieces_are_cut_and_joined_a_few_at_a_time(case):
    check(case)
    model, x = load(case), case.feeds["x"]
    gradient = jax.grad(lambda x: (model(x)["y"] ** 2).sum() / 2)
    found = traced(gradient, x)
    assert max(len(step.invars) for step in found if step.primitive.name == "concatenate") <= 8
    assert sum(y.aval.size for step in found for y in step.outvars) < 80 * x.size
    want = x * (x == x.min(0)) if case.model.graph.node[-1].op_type == "Max" else x
    np.testing.assert_array_equal(jax.jit(gradient)(x), want)


def test_slices_that_overlap_or_leave_gaps():
    parts = "\n".join(
        f"g{i} = Slice(x, v{max(i - 2, 0) + 1}, v{max(i - 2, 0) + 2})" for i in range(MANY)
    )
    check(rejoined(parts))
    check(rejoined(parts.replace("(x, v5, v6)", "(x, v4, v6)"), "Concat<axis=0>"))


def test_a_padded_concat_of_many_tensors_closes_them_up_at_once():
    def build(sizes):
        feeds = {f"x{i}": rand(2, sizes[i % 3], seed=i) for i in range(20)}
        dims = {name: [2, "abc"[i % 3]] for i, name in enumerate(feeds)}
        return make(17, f"y = Concat<axis=1>({', '.join(feeds)})", feeds, dims=dims)

    model = load(build([1, 1, 1]), buckets={"a": [8], "b": [4], "c": [4]})
    for case in map(build, ([5, 3, 2], [8, 0, 4], [0, 4, 1])):
        assert_matches(case, list(model(case.feeds).values()), expected(case))
    assert model.cache_info().misses == 1


def test_a_padded_split_into_many():
    case = rejoined(SPLIT_UP, "Concat<axis=2>", dims={"x": [MANY, "n", 3]})
    check(case, buckets={"n": [4]})
