"""What a rewrite is written with. `docs/writing-a-pass.md` shows how."""

from onnx2jax.passes.patterns.expressions import ANY, NOTHING, Expression, Operators, near, op, ours
from onnx2jax.passes.patterns.matching import Match, Matched
from onnx2jax.passes.patterns.rewriting import Rule, rewrite, rewrites_in

__all__ = [
    "ANY",
    "NOTHING",
    "Expression",
    "Match",
    "Matched",
    "Operators",
    "Rule",
    "near",
    "op",
    "ours",
    "rewrite",
    "rewrites_in",
]
