"""Exact padding: one program, traced at the sizes of a bucket, for every smaller shape.

A padded axis holds its true elements first, and then anything at all. So a node that mixes
positions along it needs a rule, which masks the padding and works out the result's true shape.
Each rule stands beside its lowering in `ops/`.
"""

from onnx2jax.padding.interpreter import (
    GUARDS_PASSED,
    SIZES,
    Clipped,
    PaddedInputs,
    Padder,
    Varies,
    interpret_with_bounds,
)
from onnx2jax.sizes.expressions import LONGEST, NoRule, TooLarge
from onnx2jax.sizes.formulas import Cost, Formulas, Solution

__all__ = [
    "GUARDS_PASSED",
    "LONGEST",
    "SIZES",
    "Clipped",
    "Cost",
    "Formulas",
    "NoRule",
    "PaddedInputs",
    "Padder",
    "Solution",
    "TooLarge",
    "Varies",
    "interpret_with_bounds",
]
