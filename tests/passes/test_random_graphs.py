"""Random graphs against onnxruntime, to show that layouts, fusion and hoisting change nothing."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.kit import check, f32, i64, load, make, rand

# Each step keeps the shape (2, 4, 4, 4), so a wrong axis gives wrong numbers and not an error.
# {a} and {b} are earlier values, {y} is the result, and {w} is a weight of the listed shape.
STEPS = [
    ("{y} = Conv<pads=[1, 1, 1, 1]>({a}, {w})", (4, 4, 3, 3)),
    ("{y} = Conv({a}, {w}, vector)", (4, 4, 1, 1)),
    ("{y} = Conv<group=4, pads=[2, 0, 0, 1]>({a}, {w})", (4, 1, 3, 2)),
    (
        "{y}_ = Conv({a}, {w})\n {y} = BatchNormalization({y}_, vector, vector, vector, positive)",
        (4, 4, 1, 1),
    ),
    ("{y} = BatchNormalization({a}, {w}, vector, vector, positive)", (4,)),
    ("{y} = InstanceNormalization<epsilon=0.1>({a}, {w}, vector)", (4,)),
    ("{y} = ConvTranspose<pads=[1, 0, 0, 1]>({a}, {w})", (4, 4, 2, 2)),
    ("{y} = Add({a}, {b})", ()),
    ("{y} = Add({a}, {w})", (4,)),
    ("{y} = Mul({w}, {a})", (4, 1, 1)),
    ("{y} = PRelu({a}, {w})", (4, 1)),
    ("{y}_ = Sub({a}, {w})\n {y} = ReduceMean<axes=[0], keepdims=0>({y}_)", (3, 1, 4, 1, 1)),
    ("{y}_ = Sigmoid({a})\n {y} = Mul({a}, {y}_)", ()),
    ("{y}_ = GlobalAveragePool({a})\n {y} = Mul({b}, {y}_)", ()),
    ("{y}_ = ReduceMax<axes=[0, 2], keepdims=0>({a})\n {y} = Max({b}, {y}_)", ()),
    ("{y}_ = Concat<axis=1>({a}, {b})\n {y} = Slice({y}_, two, six, one)", ()),
    ("{y}_, {y}__ = Split<axis=-1>({a})\n {y} = Concat<axis=3>({y}__, {y}_)", ()),
    ("{y}_ = MaxPool<kernel_shape=[2, 1], strides=[2, 1]>({a})\n {y} = Resize({y}_, , taller)", ()),
    ("{y} = AveragePool<kernel_shape=[1, 3], pads=[0, 1, 0, 1]>({a})", ()),
    ("{y} = Pad({a}, shift)", ()),
    ("{y} = Transpose<perm=[0, 2, 3, 1]>({a})", ()),
    ("{y} = Softmax<axis=1>({a})", ()),
    ("{y}_ = Transpose({w})\n {y} = MatMul({a}, {y}_)", (4, 4)),
]
SHARED = {
    "vector": rand(4),
    "positive": f32([1, 2, 3, 4]),
    "one": i64([1]),
    "two": i64([2]),
    "six": i64([6]),
    "taller": f32([1, 1, 2, 1]),
    "shift": i64([0, 1, 0, -1, 0, -1, 0, 1]),
}


@given(st.data())
def test_random_graph_matches_onnxruntime(data):
    values, lines, consts = ["x"], [], dict(SHARED)
    first = data.draw(st.sampled_from(STEPS[:4]))
    for index, (text, shape) in enumerate(
        [first, *data.draw(st.lists(st.sampled_from(STEPS), min_size=3, max_size=8))]
    ):
        other = data.draw(st.sampled_from(values))
        lines.append(text.format(a=values[-1], b=other, y=f"v{index}", w=f"w{index}"))
        consts[f"w{index}"] = np.asarray(rand(*shape, seed=index) / 2)
        values.append(f"v{index}")
    inner = data.draw(st.sampled_from(values[1:-1]))
    outputs = f"float[2, 4, 4, 4] {inner}, float[2, 4, 4, 4] {values[-1]}"
    case = make(17, "\n".join(lines), {"x": rand(2, 4, 4, 4)}, consts, outputs=outputs, atol=1e-5)
    check(case, conv=data.draw(st.sampled_from(["auto", "lax", "im2col"])))


def test_long_chain_is_cut_without_changing_it():
    body = "\n".join(f"v{i + 1} = {('Sin', 'Neg')[i % 2]}(v{i})" for i in range(130))
    case = make(17, body, {"v0": rand(3)}, outputs="v130")
    check(case)
    assert str(jax.make_jaxpr(load(case))(rand(3))).count("optimization_barrier") == 2
