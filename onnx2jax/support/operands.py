"""A primitive's rules differentiate its function by some of the operands only."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def partly(
    function: Callable[[list[Any]], Sequence[Any]], operands: Sequence[Any], some: Mapping[int, Any]
) -> list[Any]:
    """`function(operands)`, with `some` in their places."""
    return list(function([some.get(at, x) for at, x in enumerate(operands)]))
