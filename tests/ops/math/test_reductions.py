import numpy as np
import onnxruntime
import pytest
from hypothesis import given

from tests.kit import INF, NAN, check, f16, f32, i64, node, rand
from tests.ops.drawing import check_any_way, check_transformed, draws, values
from tests.versions import is_old

EXACT = ("Sum", "Prod", "Max", "Min", "L1", "SumSquare")
INEXACT = ("Mean", "L2", "LogSum", "LogSumExp")


@given(draws)
def test_reduce(draw):
    kind, opset = draw.one(*EXACT, *INEXACT), draw.one(18, 11)
    dtype = draw.one("f4", "f8", "i4", "i8") if kind in EXACT and kind != "Prod" else "f4"
    shape = draw.shape(empty=kind in ("Sum", "Prod", "L1", "L2"))
    x, axes = values(shape, dtype), draw.axes(len(shape))
    if 0 in shape:  # for an empty input, onnxruntime ignores negative axes
        axes = [axis % len(shape) for axis in axes]
    feeds, keepdims = {"x": np.asarray(abs(x)) if kind == "LogSum" else x}, draw.flag()
    if opset == 11:
        case = node(f"Reduce{kind}", feeds, opset=11, axes=axes or None, keepdims=keepdims)
    else:
        attributes = {"keepdims": keepdims, "noop_with_empty_axes": draw.flag()}
        case = node(f"Reduce{kind}", feeds, {"axes": i64(axes)}, **attributes)
        if attributes["noop_with_empty_axes"] and not axes and is_old(onnxruntime):
            case.oracle = "reference"  # it skips the rest of the operator, such as L1's abs
    check_any_way(draw, case)


@given(draws)
def test_along_one_axis(draw):
    shape = draw.shape(1, empty=False)
    axis = draw.axis(len(shape))
    op_type = draw.one("ArgMax", "ArgMin", "CumSum", "Softmax", "LogSoftmax", "Hardmax")
    if op_type.startswith("Arg"):
        flags = {"keepdims": draw.flag(), "select_last_index": draw.flag()}
        case = node(op_type, {"x": values(shape, "i4")}, axis=axis, **flags)
    elif op_type == "CumSum":
        flags = {"exclusive": draw.flag(), "reverse": draw.flag()}
        case = node(op_type, {"x": values(shape, draw.one("f4", "i4"))}, {"a": i64(axis)}, **flags)
    else:
        case = node(op_type, {"x": values(shape)}, opset=draw.one(11, 13), axis=axis)
    check_any_way(draw, case)


def test_half_precision_accumulates_wide():
    x = np.ones(4096, "f2")
    check(node("ReduceSum", {"x": x}, case={"oracle": [f16([4096])]}))
    check(node("CumSum", {"x": x}, {"a": i64(0)}, case={"oracle": [f16(np.arange(1, 4097))]}))


@pytest.mark.parametrize("shape", [(2, 4), (2, 0)])
def test_cum_prod(shape):
    feeds, consts = {"x": rand(*shape)}, {"axis": i64(1)}
    check(node("CumProd", feeds, consts, opset=26, exclusive=1, reverse=1))


def test_log_cum_sum_exp_of_infinities():
    x, want = f32([-INF, -INF, 1000, INF, INF, NAN]), f32([-INF, -INF, 1000, INF, INF, NAN])
    check(node("LogCumSumExp", {"x": x}, opset=29, case={"oracle": [want]}))


def test_log_softmax_keeps_a_small_loss():
    options = {"oracle": [f32([-np.exp(-30), -30])], "atol": 0}
    check(node("LogSoftmax", {"x": f32([30, 0])}, case=options))


@pytest.mark.parametrize("op_type", ["LogSoftmax", "ReduceL2", "ReduceLogSumExp"])
def test_transformations(op_type):
    check_transformed(node(op_type, {"x": f32([[1, 1, 0], [0.5, -2, 3]])}))


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "GlobalMaxPool"])
def test_nan_wins_over_a_long_axis(op_type):
    x = rand(1, 1, 100_000)
    x[..., 5] = np.nan
    check(node(op_type, {"x": x}, case={"oracle": [x[..., 5:6]]}))
