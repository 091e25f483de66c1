"""An index out of range, or an integer divided by zero, never gives a plausible number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import onnx2jax
from tests.kit import assert_matches, bools, check, expected, f32, i32, i64, load, make, rand
from tests.padding.comparing import only_padded

MS = "com.microsoft."
TABLE = {"t": rand(5, 4)}
ANGLES = {"cos": rand(5, 2), "sin": rand(5, 2, seed=1)}
IMAGES = {"x": rand(2, 1, 4, 4)}
GATES = {"x": rand(3, 2, 2), "w": rand(1, 2, 2), "r": rand(1, 2, 2)}
QKV = {"q": rand(2, 1, 1, 4), "k": rand(2, 1, 3, 4), "v": rand(2, 1, 3, 4, seed=1)}
PASTS = {"k": rand(1, 1, 4, 16), "v": rand(1, 1, 4, 16, seed=1)}

#: The opset, the body, a sound `i`, one at fault, the constants, and a part of the message.
OPERATORS = {
    "Gather": (17, "y = Gather(t, i)", i64([-5, 4]), i64([1, 5]), TABLE, "index 5 .* size 5"),
    "from the end": (17, "y = Gather(t, i)", i32([0]), i32([-6]), TABLE, "index -6 .* size 5"),
    "GatherElements": (
        17, "y = GatherElements<axis=1>(t, i)", i64([[3]]), i64([[4]]), TABLE, "index 4 .* size 4",
    ),
    "GatherND": (17, "y = GatherND(t, i)", i64([[4, 3]]), i64([[4, 4]]), TABLE, "4 .* size 4"),
    "ScatterElements": (
        17, "y = ScatterElements(t, i, u)", i64([[4]]), i64([[7]]), TABLE | {"u": f32([[1]])},
        "index 7 .* size 5",
    ),
    "ScatterND": (
        17, 'y = ScatterND<reduction="add">(t, i, u)', i64([[4]]), i64([[5]]),
        TABLE | {"u": rand(1, 4)}, "index 5 .* size 5",
    ),
    "TensorScatter": (
        24, "y = TensorScatter(c, u, i)", i64([2]), i64([3]),
        {"c": rand(1, 4, 2), "u": rand(1, 2, 2)}, "index 4 .* size 4",
    ),
    "ArrayFeatureExtractor": (
        17, "y = ai.onnx.ml.ArrayFeatureExtractor(t, i)", i64([3]), i64([-1]), TABLE, "index -1",
    ),
    "OneHotEncoder": (
        17, "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[3, 7], zeros=0>(i)", i64([7, 3]),
        i64([3, 4]), {}, "category 4 is unknown",
    ),
    "ReverseSequence": (
        17, "y = ReverseSequence(t, i)", i64([5, 3, 1, 2]), i64([1, 6, 1, 1]), TABLE, "length 6",
    ),
    "RNN": (
        17, 'y = RNN<hidden_size=2>(x, w, r, "", i)', i32([3, 1]), i32([3, 4]), GATES, "length 4",
    ),
    "MaxUnpool": (
        17, "y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, i)", i64([[[0, 3]]]), i64([[[0, 4]]]),
        {"x": rand(1, 1, 2)}, "index 4 .* size 4",
    ),
    "RoiAlign": (
        17, "y = RoiAlign<sampling_ratio=1>(x, rois, i)", i64([1]), i64([2]),
        IMAGES | {"rois": f32([[0, 0, 2, 2]])}, "index 2 .* size 2",
    ),
    "MaxRoiPool": (
        17, "y = MaxRoiPool<pooled_shape=[1, 1]>(x, i)", f32([[1, 0, 0, 2, 2]]),
        f32([[2, 0, 0, 2, 2]]), IMAGES, "index 2 .* size 2",
    ),
    "RotaryEmbedding": (
        23, "y = RotaryEmbedding(x, cos, sin, i)", i64([[0, 4]]), i64([[0, -1]]),
        ANGLES | {"x": rand(1, 1, 2, 4)}, "index -1 .* size 5",
    ),
    "a first position": (
        17, f"y = {MS}RotaryEmbedding(x, i, cos, sin)", i64([3]), i64([4]),
        ANGLES | {"x": rand(1, 1, 2, 4)}, "index 5 .* size 5",
    ),
    "EmbedLayerNormalization": (
        17, f'y, n = {MS}EmbedLayerNormalization(i, "", t, t, "", g, g)', i32([[4, 0]]),
        i32([[4, -1]]), TABLE | {"g": rand(4)}, "index -1 .* size 5",
    ),
    "Attention": (
        24, 'y = Attention(q, k, v, "", "", "", i)', i64([3, 1]), i64([4, 1]), QKV, "length 4",
    ),
    "a mask of lengths": (
        17, f"y = {MS}Attention<num_heads=1>(x, w, b, i)", i32([1]), i32([-1]),
        {"x": rand(1, 2, 4), "w": rand(4, 12), "b": rand(12)}, "length -1",
    ),
    "GroupQueryAttention": (
        21, f"y, a, b = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, k, v, i, n)",
        i32([3]), i32([4]), PASTS | {"q": rand(1, 1, 16), "n": i32(4)}, "length 5 .* size 4",
    ),
    "a loss": (
        17, "y = NegativeLogLikelihoodLoss<ignore_index=-100>(t, i)", i64([0, 3, -100, 1, 1]),
        i64([0, 3, -100, 1, 4]), TABLE, "index 4 .* size 4",
    ),
    "Div": (17, "y = Div(n, i)", i32([2, -3]), i32([2, 0]), {"n": i32(7)}, "by zero"),
    "Mod": (17, "y = Mod(n, i)", i64([2, -3]), i64([0, 1]), {"n": i64([7, 8])}, "by zero"),
}  # fmt: skip


def is_poisoned(y):
    y = np.asarray(y)
    if y.dtype.kind == "f":
        return np.isnan(y).all()
    return (y == (np.iinfo(y.dtype).min if y.dtype.kind in "iu" else False)).all()


def on_device(feeds):
    with jax.enable_x64(True):
        return jax.device_put(feeds)


@pytest.mark.filterwarnings("ignore:JAX has cut")
@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_raises_or_spoils_the_one_item(name):
    opset, body, good, bad, consts, message = OPERATORS[name]
    case = make(opset, body, {"i": good}, consts, atol=1e-5)
    model, [want] = load(case), expected(case)
    assert_matches(case, model(good)["y"], want)
    with pytest.raises(onnx2jax.OperatorError, match=message):
        model(bad)
    ys = jax.jit(jax.vmap(model))(np.stack([bad, good]))["y"]
    assert is_poisoned(ys[0])
    np.testing.assert_allclose(ys[1], want, atol=1e-5)


@pytest.fixture(scope="module")
def erasing():
    """Each output would hide a NaN from the Gather."""
    body = """[lookup] rows = Gather(t, i)
        codes = QuantizeLinear(rows, scale) y = DequantizeLinear(codes, scale)
        best = ArgMax<axis=1>(rows) flags = Equal(best, best)"""
    consts = TABLE | {"scale": f32(0.01)}
    return make(17, body, {"i": i64([1, 2])}, consts, outputs="y, best, flags", dims={"i": ["n"]})


MESSAGE = "'lookup'.* index 40000 is outside an axis of size 5"
BAD = i64([1, 40000, 7])


def test_a_call_that_waits_raises_each_time(erasing):
    model = load(erasing)
    model(i64([1, 2, 3]))
    for _ in range(2):
        with pytest.raises(onnx2jax.OperatorError, match=MESSAGE):
            model(BAD)
    with pytest.raises(onnx2jax.OperatorError, match=f"index {2**40} is outside"):
        model(i64([0, 0, 2**40]))
    assert not is_poisoned(model(i64([1, 2, 3]))["y"])


def test_a_session_raises_even_for_jax_arrays(erasing):
    session = onnx2jax.InferenceSession(erasing.model.SerializeToString())
    session.run(None, {"i": on_device(i64([1, 2, 3]))})
    with pytest.raises(onnx2jax.OperatorError, match=MESSAGE):
        session.run(None, {"i": on_device(BAD)})


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(on_device(BAD)),
        lambda model: jax.jit(model)(BAD),
        lambda model: jax.jit(lambda: model(BAD))(),
        lambda model: jax.jit(lambda frozen, i: frozen(i))(model.freeze(BAD), BAD),
        lambda model: jax.jit(model.patched({"rows": jnp.nan_to_num}))(BAD),
        lambda model: model.export().call(i32(BAD)),
    ],
    ids=["JAX arrays", "jit", "closed over", "frozen", "patched", "exported"],
)
def test_any_other_call_spoils_every_output(erasing, call):
    outputs = call(load(erasing))
    assert [is_poisoned(y) for y in outputs.values()] == [True] * 3


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize("errors", [checkify.user_checks, checkify.all_checks], ids=["user", "all"])
def test_checkify_names_the_node(erasing, transform, errors):
    model = load(erasing)
    checked = checkify.checkify(transform(lambda i: model(i.reshape(-1))), errors)
    assert "'lookup'" in checked(BAD)[0].get()
    assert checked(i64([1, 2, 3]))[0].get() is None


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_gradient_is_spoiled_too(checkpoint):
    case = make(
        17,
        "r = Gather(t, i) k = IsNaN(r) s = Where(k, x, r) y = Mul(s, x)",
        {"i": i64([1]), "x": rand(4)},
        TABLE,
    )
    model, x = load(case, checkpoint=checkpoint), case.feeds["x"]
    gradient = jax.grad(lambda x, i: model(i, x)["y"].sum())
    np.testing.assert_array_equal(gradient(x, i32([4])), TABLE["t"][4])
    assert np.isnan(gradient(x, i32([5]))).all()


def test_no_host_callback_is_added(erasing):
    assert "callback" not in jax.jit(load(erasing)).lower(BAD).as_text()


def test_a_fault_in_an_earlier_stage_is_raised_before_its_result_is_used():
    body = "[lookup] n = Gather(sizes, i) y = ConstantOfShape(n)"
    model = load(make(17, body, {"i": i64([0, 1])}, {"sizes": i64([2, 3])}))
    with pytest.raises(onnx2jax.OperatorError, match=r"'lookup'.* index 2 "):
        model(on_device(i64([0, 2])))


@pytest.mark.parametrize("cast", ["Identity", "Abs"])
def test_a_large_constant_index_is_checked(cast):
    consts = {"t": rand(5, 2000), "big": np.arange(2000).reshape(1, -1) % 5}
    body = f"i = {cast}(big) r = GatherElements(t, i) y = Add(r, x)"
    check(make(17, body, {"x": rand(1)}, consts))
    consts["big"][0, 1500] = 9
    with pytest.raises(onnx2jax.OperatorError, match=r"index 9 .* size 5"):
        load(make(17, body, {"x": rand(1)}, consts))(rand(1))


IF = """y = If<then_branch = a () => (float[4] r) { [lookup] r = Gather(t, i) },
    else_branch = b () => (float[4] s) { s = Gather(t, zero) }>(go)"""
STEP = """[lookup] r = Gather(t, at) total2 = Add(total, r)"""
LOOP = f"""y = Loop<body = b (int64 k, bool c, float[4] total) => (bool c2, float[4] total2) {{
    at = Add(k, i) {STEP} c2 = Less(k, stop) }}>(%s, go, start)"""
SCAN = f"""places = Add(steps, i) y = Scan<num_scan_inputs=1, body = b (float[4] total, int64 at)
    => (float[4] total2) {{ {STEP} }}>(start, places)"""
CONSTS = TABLE | {"zero": i64(0), "start": rand(4), "steps": i64([0, 1]), "nine": i64(9)}
#: The body, and the values of `i` and `go` that are sound, and those that are not.
CONTROL = {
    "If": (IF, (7, False), (7, True)),
    "a Loop that skips": (LOOP % "nine", (3, True), (4, True)),
    "a Loop that never starts": (LOOP % '""', (7, False), (4, True)),
    "Scan": (SCAN, (3, True), (4, True)),
}


@pytest.mark.parametrize("is_padded", [False, True], ids=["exact", "padded"])
@pytest.mark.filterwarnings("ignore:JAX has cut")
@pytest.mark.parametrize("name", CONTROL)
def test_only_a_branch_or_an_iteration_that_runs_counts(name, is_padded):
    body, *values = CONTROL[name]
    good, bad = ({"i": i64(i), "go": bools(go), "stop": i64(1)} for i, go in values)
    consts = dict(CONSTS)
    if is_padded:  # under a transformation, the table is a selection of five rows out of six
        body = f"t = Compress<axis=0>(all, kept) {body}"
        consts["all"] = np.concatenate([rand(1, 4), consts.pop("t")])
        good["kept"] = bad["kept"] = np.arange(6) > 0
    case = make(17, body, good, consts, outputs="float[4] y")
    model, [want] = load(case), expected(case)
    assert_matches(case, model(good)["y"], want)
    with pytest.raises(onnx2jax.OperatorError, match=r"'lookup'.* index [57] "):
        model(bad)
    both = jax.tree.map(lambda *xs: np.stack(xs), good, bad)
    error, ys = checkify.checkify(jax.jit(lambda x: jax.lax.map(model, x)))(both)
    assert "'lookup'" in error.get()
    for y in ys["y"], jax.vmap(model)(both)["y"]:
        assert_matches(case, y[0], want)
        assert is_poisoned(y[1])


def test_a_fault_ends_a_loop_that_would_never_stop():
    body = """y = Loop<body = b (int64 k, bool c, int32 at) => (bool c2, int32 next) {
        next = Gather(links, at) e = Equal(next, end) c2 = Not(e) }>("", go, first)"""
    consts = {"links": i32([2, 9, -1]), "end": i32(-1), "go": bools(True)}
    model = load(make(17, body, {"first": i32(0)}, consts, outputs="int32 y"))
    assert model(i32(0))["y"] == -1
    with pytest.raises(onnx2jax.OperatorError, match="index 9 "):
        model(i32(1))


def test_the_trial_of_a_body_that_never_runs_does_not_count():
    body = """y = Loop<body = b (int64 k, bool c) => (bool c2, r) {
        c2 = Less(k, n) r = Div(x, d) }>(n, go)"""
    feeds = {"n": i64(0), "x": i32([4, 6]), "d": i32([0, 0])}
    y = load(make(17, body, feeds, {"go": bools(True)}, outputs="int32[?, ?] y"))(feeds)["y"]
    assert y.shape == (0, 2)


#: The opset, the body, a sound row of `i` and one at fault, and the constants.
PADDED = {
    "Gather": (17, "y = Gather(t, i)", i64([4]), i64([5]), TABLE),
    "Div": (17, "m = Sub(i, i) d = Add(m, i) y = Div(i, d)", i32([3]), i32([0]), {}),
    "OneHotEncoder": (17, OPERATORS["OneHotEncoder"][1], i64([7]), i64([4]), {}),
    "EmbedLayerNormalization": (*OPERATORS["EmbedLayerNormalization"][:2], i32([4]), i32([5]),
        TABLE | {"g": rand(4)}),
}  # fmt: skip


@pytest.mark.parametrize("name", PADDED)
def test_padding_never_counts(name):
    opset, body, good, bad, consts = PADDED[name]
    case = make(opset, body, {"i": np.stack([good] * 3)}, consts, dims={"i": ["n", 1]}, atol=1e-5)
    model = load(case, shapes="padded")
    with only_padded():
        assert_matches(case, [model(case.feeds)["y"]], expected(case))
    assert_matches(case, [model(case.feeds)["y"]], expected(case))
    assert model.cache_info().misses == 1
    with pytest.raises(onnx2jax.OperatorError):
        model(np.stack([good, good, bad]))


@pytest.mark.parametrize(
    ("body", "sound", "faulty"),
    [
        ("y = Gather(s, one)", [3, 4, 0], [3, 0, 0]),
        ("n = Size(s) m = Cast<to=6>(n) y = Div(twelve, m)", [3, 4, 0], [0, 0, 0]),
        ("d = Sub(s, four) q = Div(twelve, d) y = ReduceSum(q)", [3, 0, 0], [3, 4, 0]),
        ("z = ReduceSum(x) q = Div(s, z) y = ReduceSum(q)", [0, 0, 0], [3, -3, 0]),
    ],
    ids=["index", "count", "element", "nothing"],
)
def test_a_size_that_depends_on_values(body, sound, faulty):
    consts = {"one": i64(1), "twelve": i32(12), "four": i32(4), "zero": i32(0)}
    body = f"kept = Greater(x, zero) s = Compress(x, kept) {body}"
    model = load(make(17, body, {"x": i32(sound)}, consts))
    function = jax.jit(jax.vmap(model))
    ys = function(i32([sound, faulty]))["y"]
    assert ys[0] == model(i32(sound))["y"]
    assert is_poisoned(ys[1])
    assert "callback" not in function.lower(i32([sound, faulty])).as_text()


def test_dividing_nothing_by_zero_is_no_fault():
    check(make(17, "y = Div(a, b)", {"a": i32([]), "b": i32([0])}, oracle=[i32([])]), jit=True)


@pytest.mark.parametrize(
    ("body", "sound", "faulty", "message"),
    [
        ("y, at = TopK(x, n)", i64([2]), i64([4]), "k 4 does not fit"),
        ("y = Range(first, last, n)", i64(1), i64(0), "delta is zero"),
    ],
)
def test_a_bounded_node_refuses_what_the_plain_one_does(body, sound, faulty, message):
    case = make(17, body, {"n": sound}, {"x": rand(3), "first": i64(0), "last": i64(2)})
    model = load(case, bounds={"y": 2})
    assert_matches(case, [model(sound)["y"]], expected(case))
    with pytest.raises(onnx2jax.OperatorError, match=message):
        model(faulty)


@pytest.mark.filterwarnings("ignore:JAX has cut")
@pytest.mark.parametrize("name", CONTROL)
def test_only_one_shard_is_poisoned(name):
    body, _, (bad, go) = CONTROL[name]
    case = make(
        17, body, {"i": i64(0), "go": bools(go), "stop": i64(1)}, CONSTS, outputs="float[4] y"
    )
    model, mesh = load(case), jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))

    def shard(i, go):
        return model(i[0], go, i32(1))["y"][None]

    mapped = jax.shard_map(
        shard, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    )
    ys = jax.jit(mapped)(i32([0, bad]), True)
    assert_matches(case, ys[0], model(i64(0), True, i64(1))["y"])
    assert is_poisoned(ys[1])


@pytest.mark.parametrize("step", ["Gather(links, {})", "Div(top, {})"])
def test_a_chain_of_checks_compiles_in_proportion(step):
    def lines(count):
        body = " ".join(f"j{k + 1} = {step.format(f'j{k}')}" for k in range(count))
        consts = {"links": i32([2, 0, 1]), "top": i32(99)}
        model = load(make(17, body, {"j0": i32([1, 2])}, consts, outputs=f"j{count}"))
        return jax.jit(model).lower(i32([1, 2])).compile().as_text().count("\n")

    assert lines(24) < 4.5 * lines(6)


def test_large_outputs_are_spoiled_too():
    case = make(17, "r = Gather(t, i) y = Mul(r, x)", {"i": i32([4]), "x": rand(20000, 4)}, TABLE)
    model, x = load(case), case.feeds["x"]
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    rows, ids = jax.P("rows"), i32([4, 5])

    def function(i, x):
        return model(i, x)["y"]

    assert is_poisoned(function(jnp.array([5]), jnp.array(x)))
    assert np.isnan(jax.grad(lambda x: function(ids[1:], x).sum())(x)).all()
    sharded = jax.shard_map(function, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    for ys in jax.jit(sharded)(ids, x), jax.vmap(function, (0, None))(ids[:, None], x):
        sound, faulty = np.reshape(ys, (2, *x.shape))
        assert_matches(case, [sound], expected(case))
        assert is_poisoned(faulty)


def test_a_training_step_shows_the_fault():
    model = load(make(17, "[lookup] y = Gather(t, i)", {"i": i32([1])}, TABLE))
    step = jax.jit(jax.grad(lambda params, i: model.apply(params, i)["y"].sum()))
    error, gradient = checkify.checkify(step)(model.params, i32([9]))
    assert "'lookup'" in error.get()
    assert np.isnan(gradient["t"]).any()


def test_a_large_constant_divisor_is_checked():
    consts = {"a": np.arange(2000), "b": np.arange(2000) - 1500}
    with pytest.raises(onnx2jax.OperatorError, match="by zero"):
        load(make(17, "q = Div(a, b) y = Add(q, x)", {"x": i64([1])}, consts))(i64([1]))


def test_an_export_checks_a_divisor_that_is_a_size():
    body = "n = Shape(x) d = Sub(n, one) y = Div(twelve, d)"
    consts = {"one": i64(1), "twelve": i64(12)}
    exported = load(make(17, body, {"x": rand(3)}, consts, dims={"x": ["n"]})).export()
    assert exported.call(rand(3))["y"].tolist() == [6]
    assert is_poisoned(exported.call(rand(1))["y"])


def test_any_numpy_input_and_the_backend_make_a_call_wait():
    feeds = {"i": i32([9]), "shape": i64([4])}
    case = make(17, "r = Gather(t, i) y = Reshape(r, shape)", feeds, TABLE)
    for run in (
        lambda: load(case)(jnp.array([9]), feeds["shape"]),
        lambda: onnx2jax.backend.prepare(case.model).run([*on_device(feeds).values()]),
    ):
        with pytest.raises(onnx2jax.OperatorError, match="index 9 "):
            run()
