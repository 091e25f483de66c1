"""Operators that run as their ONNX definitions."""

import pytest

from onnx2jax.errors import OperatorError
from tests.kit import check, i64, load, node, rand
from tests.ops.drawing import check_transformed

FEEDS = {"scores": rand(2, 4, 3), "labels": i64([[0, 3, 1], [2, 1, 3]]), "w": abs(rand(4))}


@pytest.mark.parametrize("reduction", [None, "sum", "none"])
@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_loss(op_type, reduction):
    check(node(op_type, FEEDS, opset=13, ignore_index=1, reduction=reduction))


def test_optional_output():
    check_transformed(node("SoftmaxCrossEntropyLoss", FEEDS, opset=12, outputs="y, log_prob"))


def test_unknown_attribute_is_named():
    case = node("SoftmaxCrossEntropyLoss", FEEDS, smoothing=0.1)
    with pytest.raises(OperatorError, match="unknown attribute 'smoothing'"):
        load(case)(case.feeds)
