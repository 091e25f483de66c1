"""Exact padding: one program, traced at the sizes of a bucket, for every smaller shape.

A padded axis holds its true elements first, and then anything at all. So a node that mixes
positions along it needs a rule, which masks the padding and works out the result's true shape.
"""

from onnx2jax.padding import rules  # noqa: F401 - registers them
from onnx2jax.padding.costs import Cost
from onnx2jax.padding.formulas import Formulas, Solution
from onnx2jax.padding.interpreter import (
    SOUND,
    WORDS,
    Bucket,
    Clipped,
    Padder,
    Varies,
    interpret_with_bounds,
)
from onnx2jax.padding.sizes import LONGEST, NoRule, TooLarge

__all__ = [
    "LONGEST",
    "SOUND",
    "WORDS",
    "Bucket",
    "Clipped",
    "Cost",
    "Formulas",
    "NoRule",
    "Padder",
    "Solution",
    "TooLarge",
    "Varies",
    "interpret_with_bounds",
]
