import pytest
from hypothesis import given

from tests.kit import check, f32, node, rand
from tests.ops.drawing import channels_last, check_transformed, draws

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def normalization(op_type, shape, axis=-1, training=0):
    channels, options = shape[1], {"case": CLOSE, "epsilon": 0.01}
    feeds, affine = {"x": rand(*shape)}, {"scale": rand(channels), "bias": rand(channels, seed=1)}
    if op_type == "BatchNormalization":
        consts = affine | {"mean": rand(channels, seed=2), "variance": abs(rand(channels, seed=3))}
        options |= {"outputs": "y, m, v" if training else "y", "training_mode": training}
        return node(op_type, feeds, consts, momentum=0.7, **options)
    if op_type == "LayerNormalization":
        consts = {"scale": rand(*shape[axis:]), "bias": rand(*shape[axis:], seed=1)}
        return node(op_type, feeds, consts, outputs="y, mean, inverse", axis=axis, **options)
    if op_type == "RMSNormalization":
        return node(op_type, feeds, {"scale": rand(*shape[axis:])}, opset=23, axis=axis, **options)
    if op_type == "LpNormalization":
        return node(op_type, feeds, axis=axis, p=1 + training)
    return node(op_type, feeds, affine, num_groups=2 if "Group" in op_type else None, **options)


KINDS = [f"{kind}Normalization" for kind in ("Batch", "Layer", "RMS", "Instance", "Group", "Lp")]


@given(draws)
def test_normalization(draw):
    shape = [draw.int(1, 3), draw.one(2, 4, 6), *draw.shape(1, 3, empty=False)]
    case = normalization(draw.one(*KINDS), shape, draw.axis(len(shape)), draw.flag())
    check(channels_last(case, draw.flag()))


@pytest.mark.parametrize("op_type", ["BatchNormalization", "GroupNormalization", "LpNormalization"])
def test_transformations(op_type):
    check_transformed(normalization(op_type, (2, 4, 3), training=1))


def test_batch_normalization_updates_its_statistics():
    check(normalization("BatchNormalization", (3, 2, 4), training=1))


def test_group_normalization_once_scaled_each_group():
    consts = {"scale": rand(2), "bias": rand(2, seed=1)}
    check(
        node("GroupNormalization", {"x": rand(2, 6, 3)}, consts, opset=18, num_groups=2, case=CLOSE)
    )


@pytest.mark.parametrize("pooled", [False, True])
def test_lrn(pooled):
    case = node("LRN", {"x": rand(2, 4, 3, 2)}, size=5, alpha=0.5, beta=0.6, bias=2.0)
    check(channels_last(case, pooled))


def test_mean_variance_normalization():
    check(node("MeanVarianceNormalization", {"x": rand(2, 3, 4, 2)}, case=CLOSE))


def test_zero_norm_gives_zeros():
    check(node("LpNormalization", {"x": f32([[0, 0], [3, 4]])}))
