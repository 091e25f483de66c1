"""Normalisation over the last axis, which exporters spell out before opsets 17 and 23."""

from collections.abc import Callable

import numpy as np

from onnx2jax.ir.shape_rules import integers
from onnx2jax.passes.patterns import Expression, Match, Matched, Rule, op, rewrite


@rewrite
def layer_norm(x: Expression, epsilon: Expression, scale: Expression, bias: Expression) -> Rule:
    scaled = _normalized(x - _mean(x), epsilon, scale)
    pattern = scaled + bias.where(_is_vector) | scaled
    return pattern, _norm(op.LayerNormalization, x, epsilon, scale, bias)


@rewrite
def rms_norm(x: Expression, epsilon: Expression, scale: Expression) -> Rule:
    return _normalized(x, epsilon, scale), _norm(op.RMSNormalization, x, epsilon, scale)


def _normalized(x: Expression, epsilon: Expression, scale: Expression) -> Expression:
    small = epsilon.where(lambda value: value.number is not None and value.type.rank in (0, 1))
    root = op.Sqrt(_mean(x**2 | x * x) + small)
    unit = x / root | x * (op.Reciprocal(root) | 1 / root)
    return unit * scale.where(_is_vector) | unit


def _norm(
    make: Callable[..., Expression], x: Expression, epsilon: Expression, *affine: Expression
) -> Callable[[Match], Expression]:
    def replacement(match: Match) -> Expression:
        scale, *bias = (match[part].name for part in affine)
        # Without one, a row of zeros has no slope, and a Where could not discard that.
        match.require((match[epsilon].number or 0) > 0, "its epsilon is not positive")
        one = np.ones((), match[epsilon].type.dtype)
        return make(x, scale or one, *bias, axis=-1, epsilon=match[epsilon].number)

    return replacement


def _mean(x: Expression) -> Expression:
    def is_over_last_axis(mean: Matched) -> bool:
        axes = integers(mean.node, mean.module, "axes", 1) or []
        return len(axes) == 1 and mean.type.is_last(axes[0])

    return op.ReduceMean(x, keepdims=1).where(is_over_last_axis)


def _is_vector(value: Matched) -> bool:
    return value.is_constant and value.type.rank == 1
