"""Exact padding: one program, traced at the sizes of a bucket, for every smaller shape.

A padded axis holds its true elements first, and then anything at all. So a node that mixes
positions along it needs a rule, which masks the padding and works out the result's true shape.
Each rule stands beside its lowering in `ops/`.
"""

from onnx2jax.lowering.registry import padding_rule
from onnx2jax.padding.call import Call
from onnx2jax.padding.interpreter import (
    GUARDS_PASSED,
    SIZES,
    Clipped,
    PaddedInputs,
    Padder,
    Varies,
    interpret_with_bounds,
)
from onnx2jax.padding.values import Padded, SizeTensor
from onnx2jax.sizes.expressions import LONGEST, NoRule, TooLarge, capacity, require, same, traced
from onnx2jax.sizes.formulas import Cost, Formulas, TrueSizes

__all__ = [
    "GUARDS_PASSED",
    "LONGEST",
    "SIZES",
    "Call",
    "Clipped",
    "Cost",
    "Formulas",
    "NoRule",
    "Padded",
    "PaddedInputs",
    "Padder",
    "SizeTensor",
    "TooLarge",
    "TrueSizes",
    "Varies",
    "capacity",
    "interpret_with_bounds",
    "padding_rule",
    "require",
    "same",
    "traced",
]
