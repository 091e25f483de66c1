"""Odd but runnable graphs, symbolic dims, control flow, value-dependent shapes, non-tensors."""

from onnx import TensorProto, helper, numpy_helper

from tests.cases import case
from tests.kit import (
    I64_MAX,
    bools,
    f32,
    i64,
    make,
    ramp,
    rand,
    rename,
    reverse_nodes,
    strings,
)

# Graph structure


@case
def empty_names_are_not_values():
    """A skipped output and a skipped input share the name "" without being connected."""
    body = 'c = Clip(x, , hi)\n d, "" = Dropout(c)\n y = Clip(d, lo, "")'
    return make(13, body, {"x": rand(2, 3)}, {"hi": f32(0.5), "lo": f32(-0.5)})


@case
def ir3_initializers_listed_as_inputs():
    made = make(
        8,
        "m = MatMul(x, w)\n y = Add(m, b)",
        {"w": rand(3, 2), "x": rand(4, 3), "b": rand(2)},
        {"w": rand(3, 2), "b": rand(2)},
    )
    made.model.ir_version = 3
    made.feeds = {"x": made.feeds["x"]}
    return made


@case
def feed_overrides_initializer():
    return make(
        13, "y = Mul(x, gain)", {"x": rand(3), "gain": f32([2, 3, 4])}, {"gain": f32([1, 1, 1])}
    )


@case
def outputs_that_no_node_produces():
    return make(
        13,
        "y = Neg(x)",
        {"x": rand(2), "unused": rand(3)},
        {"w": i64([5, 6])},
        outputs="float[2] x, int64[2] w, y",
    )


@case
def unsorted_nodes():
    made = make(13, "a = Relu(x)\n b = Neg(a)\n c = Exp(a)\n y = Sub(b, c)", {"x": rand(2, 3)})
    reverse_nodes(made.model.graph)
    return made


@case
def stale_shapes_after_batch_edit():
    """The input was made dynamic by hand; the other annotations still say batch 1."""
    made = make(
        13,
        "a = Relu(x)\n s = Shape(a)\n y = Neg(a)",
        {"x": rand(3, 4)},
        dims={"x": ["n", 4]},
        outputs="float[1, 4] y, s",
    )
    made.model.graph.value_info.append(
        helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 4])
    )
    return made


@case
def names_that_collide_when_sanitised():
    made = make(
        13,
        "t = Sub(a, b)\n u = Mul(t, w)\n y = Div(u, c)",
        {"a": rand(3), "b": rand(3, seed=1), "c": ramp(3)},
        {"w": rand(3, seed=2)},
    )
    return rename(
        made,
        {
            "a": "in:0",
            "b": "in/0",
            "c": "self",
            "w": "in.0",
            "t": "0",
            "u": "größe x",
            "y": "class",
        },
    )


@case
def sparse_initializer_flat_indices():
    made = make(13, "y = MatMul(x, w)", {"x": rand(2, 3)}, outputs="float[2, 4] y")
    values = numpy_helper.from_array(f32([2, -1, 5]), "w")
    indices = numpy_helper.from_array(i64([1, 6, 11]), "w_indices")
    made.model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 4]))
    return made


@case
def function_attribute_references():
    """The same function twice: once with the attribute given, once with its default."""
    functions = """
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    return make(
        18,
        "p = local.Leak<slope=0.1>(x)\n y = local.Leak(p)",
        {"x": rand(2, 4)},
        functions=functions,
    )


# Symbolic dims


@case
def placeholder_dims_are_unrelated():
    """'?', '', an unset dim and -1 each mean 'any size', and never 'the same size'."""
    return make(
        13,
        "y = ReduceSum<keepdims=0>(x)\n z = Neg(v)",
        {"x": rand(2, 3, 4, 5), "v": rand(2, 3, 4)},
        outputs="y, float[?, ?, ?] z",
        dims={"x": ["?", "?", "", ""], "v": [-1, -1, None]},
        atol=1e-5,
    )


@case
def dim_names_that_are_expressions():
    return make(
        13,
        "c = Concat<axis=1>(past, x)\n y = Mul(c, mask)",
        {"past": rand(2, 3), "x": rand(2, 1), "mask": rand(2, 4)},
        dims={
            "past": ["Dim.0", "past"],
            "x": ["Dim.0", "floor(n/2 - 1/2) + 1"],
            "mask": ["Dim.0", "past + 1"],
        },
    )


@case
def one_symbol_with_two_sizes():
    """Exporters often give encoder and decoder lengths one name."""
    return make(
        13,
        "t = Transpose(k)\n y = MatMul(q, t)",
        {"q": rand(2, 4), "k": rand(5, 4)},
        dims={"q": ["length", 4], "k": ["length", 4]},
    )


@case
def shape_arithmetic_feeds_reshape():
    body = """
        s = Shape(x)
        n = Gather(s, one)
        half = Div(n, two)
        h = Unsqueeze(half, zero)
        lead = Slice(s, zero, ones)
        target = Concat<axis=0>(lead, h, rest)
        r = Reshape(x, target)
        steps = Range(start, half, one)
        f = Cast<to=1>(steps)
        c = Unsqueeze(f, ones)
        y = Add(r, c)"""
    consts = {
        "start": i64(0),
        "one": i64(1),
        "two": i64(2),
        "zero": i64([0]),
        "ones": i64([1]),
        "rest": i64([-1]),
    }
    return make(
        13,
        body,
        {"x": rand(2, 6, 2)},
        consts,
        dims={"x": ["b", "n", 2]},
        outputs="float[b, ?, ?] y",
    )


# Control flow


@case
def if_on_shape_with_invalid_dead_branch():
    """Only the branch that the shape selects can be evaluated at all."""
    body = """
        s = Shape<start=1, end=2>(x)
        c = Equal(s, one)
        y = If(c) <
            then_branch = t () => (float[?] a) { a = Squeeze(x, one) },
            else_branch = e () => (float[?, ?] b) { b = Neg(x) }>"""
    return make(
        17, body, {"x": rand(2, 3)}, {"one": i64([1])}, dims={"x": ["b", "n"]}, outputs="float[] y"
    )


@case
def if_on_input_with_different_shapes():
    body = """
        r = If(c) <
            then_branch = t () => (float[4] a) { a = Concat<axis=0>(x, x) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>
        y = Exp(r)"""
    return make(16, body, {"c": bools(True), "x": rand(2)}, traceable=False)


@case
def nested_if_captures_outer_values():
    """Sibling branches reuse a name; the inner one reaches two scopes up."""
    body = """
        h = Exp(x)
        y = If(c) <
            then_branch = t () => (float[3] r) {
                m = Mul(h, w)
                r = If(d) <
                    then_branch = tt () => (float[3] v) { v = Add(m, x) },
                    else_branch = te () => (float[3] v) { v = Sub(m, h) }>
            },
            else_branch = e () => (float[3] r) { r = Neg(h) }>"""
    return make(16, body, {"c": bools([True]), "d": bools(False), "x": rand(3)}, {"w": ramp(3)})


@case
def loop_fixed_count_scan_output():
    body = """
        y, z = Loop(n, yes, x0) <body = b (int64 i, bool c, float[3] s)
                => (bool c2, float[3] s2, float[3] o) {
            c2 = Identity(c)
            row = Gather(rows, i)
            s2 = Add(s, row)
            o = Mul(s2, row)
        }>"""
    return make(
        16,
        body,
        {"x0": rand(3), "rows": rand(4, 3)},
        {"n": i64(4), "yes": bools(True)},
        outputs="float[3] y, float[4, 3] z",
    )


@case
def loop_while_with_int64_max_count():
    body = """
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float s) => (bool c2, float s2) {
            s2 = Add(s, s)
            c2 = Less(s2, limit)
        }>"""
    return make(
        16,
        body,
        {"x": f32(3), "limit": f32(100)},
        {"n": i64(I64_MAX), "yes": bools(True)},
        outputs="float y",
    )


@case
def loop_early_exit_shortens_scan_output():
    body = """
        y, z = Loop(n, yes, x) <body = b (int64 i, bool c, float s)
                => (bool c2, float s2, int64 o) {
            s2 = Add(s, s)
            c2 = Less(s2, limit)
            o = Identity(i)
        }>"""
    return make(
        16,
        body,
        {"x": f32(3), "limit": f32(20)},
        {"n": i64(10), "yes": bools(True)},
        outputs="float y, int64[?] z",
        traceable=False,
    )


@case
def loop_carried_state_grows():
    body = """
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?] s) => (bool c2, float[?] s2) {
            c2 = Identity(c)
            t = ReduceSum(s)
            s2 = Concat<axis=0>(s, t)
        }>"""
    return make(16, body, {"x": rand(2)}, {"n": i64(3), "yes": bools(True)}, outputs="float[?] y")


# Shapes that depend on values


@case
def nonzero_then_gather_and_mean():
    body = """
        m = Greater(x, zero)
        n = NonZero(m)
        i = Transpose(n)
        g = GatherND(x, i)
        y = ReduceMean<keepdims=0>(g)"""
    return make(
        13,
        body,
        {"x": rand(3, 4)},
        {"zero": f32(0)},
        outputs="float y, float[?] g",
        traceable=False,
    )


@case
def nms_then_gather_boxes():
    body = """
        keep = NonMaxSuppression(boxes, scores, most, iou, least)
        i = Gather<axis=1>(keep, two)
        y = Gather<axis=1>(boxes, i)"""
    feeds = {
        "boxes": f32([[[0, 0, 2, 2], [0, 0.1, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]]]),
        "scores": f32([[[0.8, 0.9, 0.7, 0.1], [0.6, 0.2, 0.1, 0.95]]]),
    }
    consts = {"most": i64([I64_MAX]), "iou": f32([0.5]), "least": f32([0.3]), "two": i64(2)}
    return make(13, body, feeds, consts, traceable=False)


@case
def unique_unsorted_then_gather():
    body = "u, first, inverse, counts = Unique<sorted=0>(x)\n y = Gather(counts, inverse)"
    return make(
        13, body, {"x": i64([7, -2, 7, 2**40, -2, 7])}, outputs="u, first, y", traceable=False
    )


@case
def range_and_topk_sized_by_inputs():
    body = "r = Range(start, stop, step)\n y, i = TopK(r, k)"
    return make(
        13,
        body,
        {"stop": i64(-8), "k": i64([2])},
        {"start": i64(5), "step": i64(-3)},
        outputs="r, y, i",
        traceable=False,
    )


@case
def slice_start_from_input():
    """The length happens to be constant, but nothing in the graph says so."""
    body = "end = Add(start, two)\n s = Slice(x, start, end)\n y = Neg(s)"
    return make(
        13,
        body,
        {"x": ramp(5, 2), "start": i64([2])},
        {"two": i64([2])},
        outputs="float[?, 2] y",
        traceable=False,
    )


# Sequences, optionals and strings


@case
def sequence_of_uneven_pieces():
    body = """
        s = SplitToSequence<axis=1>(x, sizes)
        last = SequenceAt(s, back)
        t = SequenceInsert(s, last, zero)
        y = ConcatFromSequence<axis=1>(t)
        n = SequenceLength(t)"""
    return make(
        13,
        body,
        {"x": ramp(2, 5)},
        {"sizes": i64([3, 2]), "back": i64(-1), "zero": i64(0)},
        outputs="y, n, t",
    )


@case
def optional_guards_its_element():
    body = """
        o = Optional<type = float[2]>()
        c = OptionalHasElement(o)
        y = If(c) <
            then_branch = t () => (float[2] a) { a = OptionalGetElement(o) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>"""
    return make(18, body, {"x": rand(2)})


@case
def string_labels_from_scores():
    body = "i = ArgMax<axis=1, keepdims=0>(x)\n y = Gather(labels, i)"
    return make(
        13,
        body,
        {"x": f32([[0, 2, 1], [5, 1, 0], [0, 0, 3]])},
        {"labels": strings(["", "naïve", "猫 "])},
        traceable=False,
    )


@case
def strings_select_numbers():
    body = "e = Equal(s, wanted)\n y = Where(e, x, zero)\n n = Cast<to=7>(digits)"
    feeds = {
        "s": strings(["a", "a ", "A", "a"]),
        "x": ramp(4),
        "digits": strings(["-12", "9007199254740993"]),
    }
    return make(
        19, body, feeds, {"wanted": strings("a"), "zero": f32(0)}, outputs="y, n", traceable=False
    )
