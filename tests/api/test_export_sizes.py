"""Exports with default arguments: each takes the sizes that the graph takes, and refuses others."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from onnx2jax import DynamicShapeError, OperatorError
from tests.kit import I64_MAX, assert_matches, expected, f32, i64, load, make, rand

NUMBERS = {f"n{n}": i64([n]) for n in range(9)} | {f"s{n}": i64(n) for n in range(9)}
NUMBERS |= {"minus": i64([-1]), "end": i64([I64_MAX])}


def model_of(body, dims, consts=None, opset=18, outputs="y"):
    """The body may use n0 to n8, which are vectors, and s0 to s8, which are scalars."""
    feeds = {name: rand(*[1] * len(shape)) for name, shape in dims.items()}
    consts = NUMBERS | (consts or {})
    return make(opset, body, feeds, consts, dims=dims, outputs=outputs, rtol=1e-4, atol=1e-4)


def check(case, takes, refuses=(), **arguments):
    """Each call is a shape for each input, or just the shape of the only one."""
    # Serialising drops JAX's record of the constraints, so the program itself must check them.
    artefact = jax.export.deserialize(load(case).export(**arguments).serialize())

    def feeds(call):
        shapes = [call] if len(case.feeds) == 1 else call
        return {name: rand(*shape) for name, shape in zip(case.feeds, shapes, strict=True)}

    for given in map(feeds, takes):
        outputs = artefact.call(*given.values()).values()
        want = expected(replace(case, feeds=given))
        assert_matches(case, list(outputs), [y.astype(f"{y.dtype.kind}4") for y in want])
    for given in map(feeds, refuses):
        with pytest.raises(ValueError, match="hape") as caught:
            artefact.call(*given.values())
        assert re.search("do not match|Shape mismatch", f"{caught.value} {caught.value.__cause__}")


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = Add(a, b)", [(2, 3), (2, 3)], [(2, 3), (2, 4)]),
        ("y = MatMul(a, b)", [(2, 3), (3, 5)], [(2, 3), (4, 5)]),
        ("y = Concat<axis=1>(a, b)", [(2, 3), (2, 5)], [(2, 3), (3, 3)]),
        ('y = Einsum<equation="ij,kj->ik">(a, b)', [(2, 3), (5, 3)], [(2, 3), (2, 4)]),
        ("s = Shape(b)\n y = Expand(a, s)", [(2, 3), (2, 3)], [(2, 3), (2, 4)]),
        ("s = Shape(b)\n y = Reshape(a, s)", [(2, 6), (4, 3)], [(2, 6), (4, 4)]),
        ("p = MatMul(a, w)\n y = Add(p, b)", [(2, 3), (2, 4)], [(2, 3), (3, 4)]),
    ],
    ids=["broadcast", "product", "concat", "einsum", "expand", "reshape", "fused"],
)
def test_axes_of_different_names_are_equal_only_where_they_must_be(body, good, bad):
    case = model_of(body, {"a": ["i", "j"], "b": ["k", None]}, {"w": rand(3, 4)})
    check(case, [good], [bad])


def test_cache_may_be_empty_and_its_mask_spans_old_and_new():
    body = "keys = Concat<axis=1>(past, new)\n m = Unsqueeze(mask, n2)\n y = Mul(keys, m)"
    case = model_of(body, {"mask": ["b", "total"], "past": ["b", "p", 2], "new": ["b", "n", 2]})
    takes = [[(1, 3), (1, 0, 2), (1, 3, 2)], [(2, 4), (2, 3, 2), (2, 1, 2)]]
    check(case, takes, [[(1, 3), (1, 3, 2), (1, 1, 2)]])


def test_attention_operator_takes_an_empty_cache():
    new, past = ["b", 2, "n", 4], ["c", 2, "p", "width"]
    body = "y, k, v = Attention(q, q, q, , past, past)"
    case = model_of(body, {"q": new, "past": past}, opset=23, outputs="y, k, v")
    takes = [[(1, 2, 3, 4), (1, 2, 0, 4)], [(2, 2, 1, 4), (2, 2, 5, 4)]]
    check(replace(case, oracle="reference"), takes)


def test_many_unnamed_caches():
    count = 12
    body = "\n".join(f"y{i} = Concat<axis=1>(past{i}, x)" for i in range(count))
    dims = {"x": ["b", 1], **{f"past{i}": [None, None] for i in range(count)}}
    body += f"\n y = Sum({', '.join(f'y{i}' for i in range(count))})"
    check(model_of(body, dims), [[(2, 1), *[(2, 3)] * count]])


@pytest.mark.parametrize(
    "lookup",
    [
        pytest.param("rows = Slice(table, n0, length)", id="slice"),
        pytest.param("stop = Add(length, n0)\n rows = Slice(small, n0, stop)", id="known-table"),
        pytest.param(
            """count = Squeeze(length)
            places = Range(s0, count, s1)
            shifted = Add(places, s2)
            rows = Gather(longer, shifted)""",
            id="gather",
        ),
        pytest.param(
            """count = Squeeze(length)
            places = Range(s0, count, s1)
            column = Unsqueeze(places, n1)
            zeros = Mul(column, s0)
            pairs = Concat<axis=-1>(zeros, column)
            stacked = Unsqueeze(table, n0)
            rows = GatherND(stacked, pairs)""",
            id="gather-nd",
        ),
        pytest.param(
            """start = Sub(n8, length)
            stop = Add(n8, length)
            both = Slice(relative, start, stop)
            twice = Concat<axis=0>(x, x)
            sum = Add(twice, both)
            rows = Slice(sum, n0, length)""",
            id="relative",
        ),
    ],
)
def test_length_stays_within_its_table(lookup):
    body = f"length = Shape<end=1>(x)\n {lookup}\n f = Cast<to=1>(rows)\n y = Add(x, f)"
    tables = {"table": rand(8, 2), "longer": rand(10, 2), "relative": rand(16, 2)}
    tables["small"] = np.arange(16).reshape(8, 2)
    check(model_of(body, {"x": ["n", 2]}, tables), [(1, 2), (8, 2)], [(9, 2)])


def test_square_mask_is_cut_by_old_and_new_lengths():
    body = """
        old = Shape<end=1>(past)
        new = Shape<end=1>(x)
        total = Add(old, new)
        rows = Slice(table, old, total)
        y = Add(x, rows)"""
    case = model_of(body, {"x": ["n"], "past": ["p"]}, {"table": rand(8)})
    check(case, [[(3,), (5,)], [(1,), (1,)]], [[(4,), (5,)]])


def test_slice_that_only_truncates_takes_any_length():
    body = "a = Slice(x, n0, n4)\n b = Slice(x, minus, n1, n0, minus)\n y = Concat<axis=0>(a, b)"
    check(model_of(body, {"x": ["n"]}), [(1,), (3,), (9,)])


def test_last_rows_are_counted_by_a_size_that_may_be_zero():
    body = """
        rest = Slice(x, n2, end)
        count = Shape(rest)
        back = Neg(count)
        y = Slice(x, back, end)"""
    check(model_of(body, {"x": ["n"]}), [(3,), (9,)], [(2,)])


def test_constant_index_needs_a_long_enough_axis():
    check(model_of("y = Gather(x, s3)", {"x": ["n"]}), [(4,)], [(3,)])


def test_nested_strides_need_only_the_receptive_field():
    layers = [f"h{i + 1} = Conv<strides=[2]>(h{i}, w)" for i in range(8)]
    body = "\n".join([*layers, "t = Transpose<perm=[0, 2, 1]>(h8)\n y = Reshape(t, rows)"])
    case = model_of(body, {"h0": ["b", 2, "n"]}, {"w": rand(2, 2, 3), "rows": i64([-1, 2])})
    check(case, [(1, 2, 511), (2, 2, 1234)], [(1, 2, 510)])


@pytest.mark.parametrize(
    "layer",
    [
        "MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>({})",
        "AveragePool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>({})",
        'Conv<strides=[2], auto_pad="SAME_UPPER">({}, w)',
        "ConvTranspose<strides=[2], pads=[1, 1]>({}, w)",
        "Slice({}, n1, end, n2, n2)",
    ],
)
def test_repeated_strides_stay_simple(layer):
    body = "\n".join(f"h{i + 1} = {layer.format(f'h{i}')}" for i in range(5))
    case = model_of(body, {"h0": [1, 2, "n"]}, {"w": rand(2, 2, 3)}, outputs="h5")
    check(case, [(1, 2, 64), (1, 2, 101)])


def test_skip_connection_takes_every_size_that_comes_back():
    body = """
        half = Conv<strides=[2], pads=[1, 1]>(x, w)
        quarter = Conv<strides=[2], pads=[1, 1]>(half, w)
        up = Resize(quarter, , scales)
        y = Conv<pads=[1, 1]>(half, w)
        z = Add(y, up)"""
    consts = {"w": rand(2, 2, 3), "scales": f32([1, 1, 2])}
    check(
        model_of(body, {"x": [1, 2, "n"]}, consts, outputs="z"), [(1, 2, 7), (1, 2, 8)], [(1, 2, 9)]
    )


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("t = Concat<axis=0>(minus, n4)\n y = Reshape(x, t)", (1, 1, 2, 6), (1, 1, 3, 3)),
        ("y = SpaceToDepth<blocksize=2>(x)", (1, 1, 2, 6), (1, 1, 2, 3)),
        ("y = Squeeze(x, n2)", (1, 1, 1, 6), (1, 1, 2, 6)),
        ("a, y = Split<axis=3>(x, parts)", (1, 1, 2, 5), (1, 1, 2, 6)),
        ("y, i = TopK(x, n3)", (1, 1, 2, 3), (1, 1, 2, 2)),
        ('y = Pad<mode="reflect">(x, pads)', (1, 1, 1, 3), (1, 1, 1, 2)),
    ],
    ids=["reshape", "blocks", "squeeze", "split", "top-k", "reflect"],
)
def test_operator_that_takes_only_some_sizes(body, good, bad):
    consts = {"parts": i64([2, 3]), "pads": i64([0, 0, 0, 2, 0, 0, 0, 2])}
    check(model_of(body, {"x": [1, 1, "h", "w"]}, consts), [good], [bad])


def test_padding_to_whole_windows_takes_any_length():
    body = """
        n = Shape(x)
        over = Mod(n, n4)
        short = Sub(n4, over)
        extra = Mod(short, n4)
        pads = Concat<axis=0>(n0, extra)
        padded = Pad(x, pads)
        length = Shape(padded)
        count = Div(length, n4)
        shape = Concat<axis=0>(count, n4)
        windows = Reshape(padded, shape)
        mixed = Softmax(windows)
        flat = Reshape(mixed, minus)
        cut = Slice(flat, n0, n)
        y = Add(cut, x)"""
    check(model_of(body, {"x": ["n"]}), [(1,), (4,), (7,)])


@pytest.mark.parametrize(
    "count",
    [
        pytest.param("q = Div(f, three)\n c = Ceil(q)\n count = Cast<to=7>(c)", id="ceil"),
        pytest.param("q = Mul(f, half)\n r = Add(q, half)\n count = Cast<to=7>(r)", id="round"),
        pytest.param(
            """q = Div(n, n3)
            r = Mod(n, n3)
            even = Equal(r, n0)
            more = Add(q, n1)
            count = Where(even, q, more)""",
            id="comparison",
        ),
    ],
)
def test_size_computed_in_floats_or_booleans(count):
    body = f"""n = Shape(x)
        f = Cast<to=1>(n)
        {count}
        ones = Expand(f, count)
        limit = Squeeze(f)
        steps = Range(zero, limit, one)
        y = Concat<axis=0>(ones, steps)"""
    consts = {"three": f32([3]), "half": f32([0.5]), "zero": f32(0), "one": f32(1)}
    check(model_of(body, {"x": ["n"]}, consts), [(1,), (6,), (7,)])


@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding"),
    [
        ("linear", "half_pixel", "floor"),
        ("linear", "align_corners", "floor"),
        ("cubic", "pytorch_half_pixel", "floor"),
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_ceil"),
    ],
)
def test_resize_between_symbolic_sizes(mode, coordinates, rounding):
    body = f"""s = Shape(like)
        y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}",
            nearest_mode="{rounding}">(x, , , s)"""
    case = model_of(body, {"x": [1, 1, "h", "w"], "like": [1, 1, "rows", "columns"]})
    check(case, [[(1, 1, 3, 8), (1, 1, 7, 3)], [(1, 1, 4, 5), (1, 1, 4, 10)]])


def test_resize_by_a_fraction():
    body = """y = Resize<mode="linear",
        coordinate_transformation_mode="half_pixel_symmetric">(x, , s)"""
    check(model_of(body, {"x": ["h", "w"]}, {"s": f32([1.5, 0.5])}, opset=19), [(3, 5), (4, 8)])


def test_resize_of_a_long_signal_does_not_overflow():
    body = 's = Shape(like)\n y = Resize<coordinate_transformation_mode="asymmetric">(x, , , s)'
    case = model_of(body, {"x": ["n"], "like": ["m"]})
    check(case, [[(100_000,), (50_000,)]])


def test_operators_that_count_positions():
    body = """
        t = Trilu(x)
        order = ArgMax<axis=1>(t)
        picked = GatherElements<axis=1>(x, order)
        y = ScatterElements<axis=1>(t, order, picked)"""
    check(model_of(body, {"x": ["h", "w"]}), [(1, 1), (3, 4)])


def test_float64_input():
    case = make(18, "y = Neg(x)", {"x": rand(2, dtype="float64")}, dims={"x": ["n"]})
    with jax.enable_x64(True):
        assert load(case).export().call(case.feeds["x"])["y"].tolist() == expected(case)[0].tolist()


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        pytest.param("y = Squeeze(x)", "'y' .Squeeze", id="rank"),
        pytest.param("y = Resize(x, , inexact)", "'y' .Resize", id="rounding"),
        pytest.param("c = Unsqueeze(x, n2)\n y = DFT(c)", "'y' .DFT", id="fourier"),
        pytest.param(
            """n = Shape<start=1>(x)
            f = Cast<to=1>(n)
            root = Sqrt(f)
            side = Cast<to=7>(root)
            y = Slice(x, n0, side, n1)""",
            "'root' .Sqrt",
            id="no-formula",
        ),
        pytest.param(
            """n = Shape<start=1>(x)
            over = Mod(n, n2)
            even = Equal(over, n0)
            y = If(even) <
                then_branch = t () => (float[?, ?] a) {
                    pairs = Reshape(x, pair)
                    a = ReduceSum(pairs)},
                else_branch = e () => (float[?, ?] b) { b = ReduceMax(x) }>""",
            "'pairs' .Reshape",
            id="one-branch",
        ),
        pytest.param(
            """n = Shape<start=1>(x)
            short = Less(n, n3)
            y = If(short) <
                then_branch = t () => (float[?, ?] a) { a = Concat<axis=0>(x, x) },
                else_branch = e () => (float[?, ?] b) { b = Neg(x) }>""",
            "'y' .If.*'short' .Less",
            id="branches-differ",
        ),
        pytest.param(
            """nonzero = NonZero(x)
            at = Transpose(nonzero)
            found = GatherND(x, at)
            y = ReduceSum(found)""",
            "'nonzero' .NonZero",
            id="values",
        ),
    ],
)
def test_refusal_names_the_node_and_what_to_pass(body, culprit):
    case = model_of(body, {"x": [2, "length"]}, {"inexact": f32([1, 0.7]), "pair": i64([2, -1, 2])})
    with pytest.raises(
        (OperatorError, DynamicShapeError), match=rf'(?s){culprit}.*dims={{"length": SIZE}}'
    ):
        load(case).export()
    load(case).export(dims={"length": 4})


def test_formula_that_keeps_growing_is_refused():
    body = "\n".join(f"h{i + 1} = Resize(h{i}, , scale)" for i in range(30))
    case = model_of(body, {"h0": ["n"]}, {"scale": f32([1.25])}, outputs="h30")
    with pytest.raises(OperatorError, match=r'(?s)Resize.*too complex.*"n": SIZE'):
        load(case).export()


def test_attention_ties_only_the_axes_that_its_rule_does():
    dims = {"q": ["a", 2, "b", 4], "k": ["c", 2, "d", 4], "v": ["e", 2, "f", 4]}
    case = replace(model_of("y = Attention(q, k, v)", dims, opset=23), oracle="reference")
    queries, keys = (3, 2, 1, 4), (3, 2, 5, 4)
    check(case, [[queries, keys, keys]], [[queries, keys, (3, 2, 6, 4)]])


def test_result_must_not_be_cropped_to_less_than_nothing():
    body = "y = ConvTranspose<pads=[2, 2]>(x, w)"
    check(model_of(body, {"x": [1, 2, "n"]}, {"w": rand(2, 1, 2)}), [(1, 2, 4)], [(1, 2, 2)])


def test_comparison_that_always_holds_although_jax_cannot_tell():
    body = """
        n = Shape(x)
        rounded = Add(n, n7)
        k = Div(rounded, n4)
        half = Slice(x, n0, end, n0, n2)
        twice = Concat<axis=0>(half, half)
        y, i = TopK(twice, k)"""
    check(model_of(body, {"x": ["n"]}), [(1,), (4,), (7,)])


def test_sizes_of_an_export_are_ordinary_ones_afterwards():
    exported = load(model_of("y = Neg(x)", {"x": ["n"]})).export()
    splitting = load(model_of("y, z = Split(x, two)", {"x": ["n"]}, {"two": i64([1, 1])}))
    [x] = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals)
    with pytest.raises(OperatorError, match="an axis of size n"):
        jax.eval_shape(lambda x: splitting(x), x)


def test_no_size_is_fixed_just_because_a_node_then_runs():
    case = model_of("s = Shape(x)\n y = ReduceMin(s)", {"x": ["h", "w"]})
    with pytest.raises(OperatorError, match='"h": SIZE, "w": SIZE'):
        load(case).export()
