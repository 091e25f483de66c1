"""Under a transformation, a size that depends on values is padded to the bound that it has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import DynamicShapeError
from tests.kit import assert_matches, expected, f32, i64, load, make, rand

SELECT = "m = Greater(x, zero)\n nz = NonZero(m)\n at = Transpose(nz)\n"
CONSTANTS = {"zero": f32(0), "first": i64([0]), "one": i64([1]), "last": i64([-1])}


def masked_scatter(x, values=6):
    body = f"{SELECT} s = Shape<end=1>(at)\n u = Slice(v, first, s)\n y = ScatterND(x, at, u)"
    return make(15, body, {"x": x, "v": rand(values)}, CONSTANTS)


def sum_of_roots(x):
    body = f"{SELECT} p = GatherND(x, at)\n q = Mul(p, w)\n r = Sqrt(q)\n y = ReduceSum(r)"
    return make(15, body, {"x": x, "w": f32([2])}, CONSTANTS)


def statistics(x):
    body = """f = Reshape(x, last)\n m = Greater(f, zero)\n p = Compress<axis=0>(f, m)
        both = Concat<axis=0>(p, f)\n y = ReduceMean(both)\n n = Size(p)
        r = Round(f)\n u = Unique(r)\n z = ReduceSum(u)"""
    return make(15, body, {"x": x}, CONSTANTS, outputs="y, n, z")


def experts(x):
    """Each expert takes the rows that are routed to it, and adds its results back."""
    body, previous = "best = ArgMax<axis=1, keepdims=0>(x)\n", "x"
    for e in range(2):
        body += f"""is{e} = Equal(best, e{e})\n nz{e} = NonZero(is{e})
            rows{e} = Squeeze(nz{e}, first)\n h{e} = Gather(x, rows{e})
            p{e} = MatMul(h{e}, w{e})\n t{e} = Tanh(p{e})\n c{e} = Unsqueeze(rows{e}, one)
            s{e} = Shape(t{e})\n i{e} = Expand(c{e}, s{e})
            y{e} = ScatterElements<reduction="add">({previous}, i{e}, t{e})\n"""
        previous = f"y{e}"
    consts = {"e0": i64(0), "e1": i64(2), "w0": rand(3, 3), "w1": rand(3, 3, seed=1)}
    return make(16, body, {"x": x}, CONSTANTS | consts, outputs="y1")


def embedding_bag(x):
    """As PyTorch exports it: a loop over the bags, which slices by computed offsets."""
    body = """y = Loop(bags, go) <body = b (int64 i, bool c) => (bool c2, float[3] row) {
        c2 = Identity(c)\n j = Unsqueeze(i, first)\n k = Add(j, one)
        start = Gather(offsets, j)\n end = Gather(offsets, k)\n part = Slice(ids, start, end, first)
        rows = Gather(x, part)\n row = ReduceSum<keepdims=0>(rows, first) }>"""
    cut = int((x > 0).sum()) % 5
    feeds = {"x": x, "ids": i64([1, 0, 1, 1]), "offsets": i64([0, cut, 4])}
    return make(
        15, body, feeds, CONSTANTS | {"bags": i64(2), "go": np.array(True)}, outputs="float[2, 3] y"
    )


def embedding_bag_by_a_sequence(x):
    """As PyTorch's newer exporter has it: a loop with a counter of its own, that fills a list."""
    body = """none = SequenceEmpty()
        last_i, rows = Loop(, go, start_i, none) <body = b (int64 t, bool c, int64 i,
                seq(float[1, 3]) s) => (bool c2, int64 i2, seq(float[1, 3]) s2) {
            j = Reshape(i, last)\n k = Add(j, one)\n l = Add(k, one)
            start = Slice(offsets, j, k)\n end = Slice(offsets, k, l)\n empty = Equal(start, end)
            row = If(empty) <then_branch = p () => (float[1, 3] a) { a = Identity(zeros) },
                else_branch = q () => (float[1, 3] e) {
                    part = Slice(x, start, end)\n e = ReduceSum(part, first) }>
            s2 = SequenceInsert(s, row)\n i2 = Add(i, step)\n c2 = Less(i2, bags) }>
        y = ConcatFromSequence<axis=0>(rows)"""
    feeds = {"x": x, "offsets": i64([0, int((x > 0).sum()) // 3, 2])}
    consts = {"bags": i64(2), "go": np.array(True), "start_i": i64(0), "step": i64(1)}
    return make(16, body, feeds, CONSTANTS | consts | {"zeros": f32([[0, 0, 0]])})


def by_a_count_of_flags(x):
    """`y[m] = -x[m]` from PyTorch's newer exporter, and a sum over `range(m.sum())`."""
    body = f"""{SELECT} p = GatherND(x, at)\n r = Neg(p)\n f = Reshape(m, last)
        flags = Cast<to=7>(f)\n n = ReduceSum(flags)\n u = Expand(r, n)\n y = ScatterND(x, at, u)
        end = Squeeze(n)\n steps = Range(begin, end, step)\n z = ReduceSum(steps)"""
    consts = CONSTANTS | {"begin": i64(0), "step": i64(1)}
    return make(15, body, {"x": x}, consts, outputs="y, z")


BUILDERS = [masked_scatter, sum_of_roots, statistics, experts, embedding_bag]
BUILDERS += [embedding_bag_by_a_sequence, by_a_count_of_flags]
INPUTS = [f32([[-1, 2, 0.5], [3, -4, 0]]), rand(2, 3) + 2, rand(2, 3) - 2]  # some, all and none


@pytest.mark.parametrize("build", BUILDERS)
def test_fixed_outputs_work_under_jit_and_vmap(build):
    cases = [*map(build, INPUTS)]
    model = load(cases[0])
    with jax.enable_x64(True):
        jitted = jax.jit(lambda feeds: model(feeds))
        batched = jax.vmap(jitted)(jax.tree.map(lambda *x: np.stack(x), *(c.feeds for c in cases)))
        for index, case in enumerate(cases):
            assert_matches(case, list(jitted(case.feeds).values()), expected(case))
            assert_matches(case, [y[index] for y in batched.values()], expected(case))


@pytest.mark.parametrize("x", INPUTS)
def test_the_padding_never_reaches_a_gradient(x):
    model = load(sum_of_roots(x))

    def by_hand(x, w):
        return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1) * w), 0).sum()

    got = jax.grad(lambda x, w: model(x, w)["y"].sum(), (0, 1))(x, f32([2]))
    jax.tree.map(
        np.testing.assert_allclose, got, jax.grad(by_hand, (0, 1))(x, f32([2])), (1e-6,) * 2
    )


def test_sizes_that_turn_out_not_to_fit_are_an_error():
    some, every = (masked_scatter(x, values=4) for x in INPUTS[:2])
    model = load(some)
    jitted = jax.jit(lambda feeds: model(feeds))
    assert_matches(some, list(jitted(some.feeds).values()), expected(some))
    with pytest.raises(Exception, match=r"ScatterND.*do not fit together"):
        jax.block_until_ready(jitted(every.feeds))


def test_an_output_whose_shape_depends_on_values_is_still_refused():
    model = load(make(15, f"{SELECT} y = GatherND(x, at)", {"x": INPUTS[0]}, CONSTANTS))
    with pytest.raises(DynamicShapeError, match="NonZero"):
        jax.jit(lambda x: model(x))(INPUTS[0])


def test_such_a_model_freezes_and_exports():
    case = experts(INPUTS[0])
    model = load(case)
    frozen = jax.jit(lambda frozen, x: frozen(x))(model.freeze(case.feeds), INPUTS[0])
    assert_matches(case, list(frozen.values()), expected(case))
    assert_matches(case, list(model.export().call(INPUTS[0]).values()), expected(case))
