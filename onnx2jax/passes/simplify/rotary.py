"""Rotary position embeddings, in the form `x * cos + rotate_half(x) * sin`."""

from onnx2jax.ir.shape_rules import integers
from onnx2jax.passes.patterns import ANY, Expression, Match, Matched, Rule, op, ours, rewrite

_LAST = 2**31 - 1


@rewrite
def rotary_embedding(
    x: Expression, cos: Expression, sin: Expression, start: Expression, end: Expression
) -> Rule:
    second, first = op.Slice(x, start, ANY), op.Slice(x, ANY, end)
    turned = op.Concat(-second, first).where(lambda value: len(value.node.inputs) == 2)

    def rotary(match: Match) -> Expression:
        halves = match[first], match[second]
        along_last = match[x].type.is_last(match[turned].node.attribute("axis"))
        match.require(along_last and all(map(_cuts_last_axis, halves)), "it is on another axis")
        [size] = (match[x].type.shape or (None,))[-1:]
        ends = _bounds(halves[1], "ends", 2) or [0]
        is_whole = _bounds(halves[0], "starts", 1) == [0] and ends[0] >= (size or _LAST)
        match.require(is_whole, "its two parts are not known to cover the axis")
        return ours.Rotary(x, cos, sin, start, end)

    return x * cos + turned * sin, rotary


def _bounds(part: Matched, attribute: str, index: int) -> list[int]:
    return integers(part.node, part.module, attribute, index) or []


def _cuts_last_axis(part: Matched) -> bool:
    axes = _bounds(part, "axes", 3)
    in_order = not part.node.input(4) or _bounds(part, "steps", 4) == [1]
    return len(axes) == 1 and part.type.is_last(axes[0]) and in_order
