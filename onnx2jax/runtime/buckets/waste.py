"""Whether padding costs so much that a tighter program, or an exact one, should take the call."""

from collections.abc import Sequence

from onnx2jax.padding import Cost, Formulas

#: The most that padding may multiply a cost by, unless the cost stays slight.
MOST_TIMES = 4
#: About a millisecond's work.
SLIGHT = Cost(elements=1 << 20, largest=1 << 20, multiplications=1 << 25)


def tolerance(nodes: int) -> Cost:
    """What a call gets through sooner than a compile of so many nodes. Memory has its own limit."""
    milliseconds = 16 + nodes // 2
    elements, largest, multiplications = SLIGHT
    return Cost(elements * milliseconds, largest * 16, multiplications * milliseconds)


def compile_ratio(formulas: Formulas, nodes: int) -> int:
    """About how many exact programs compile in the time of this one, if that is more than a few.

    Layers of one size share their kernels. If each has its own, each needs kernels that read it.
    """
    return len(formulas.tables) // 6 if len(formulas.tables) >= nodes // 4 else 0


def is_wasteful(formulas: Formulas, tolerated: Cost, *calls: Sequence[int]) -> bool:
    """Whether the program costs several times as much as an exact one, for each of these sizes."""

    def exceeds(exact: Cost) -> bool:
        measures = zip(formulas.padded_cost, exact, tolerated, strict=True)
        return any(padded > max(MOST_TIMES * true, slight) for padded, true, slight in measures)

    # The first test spares most calls the formulas.
    return exceeds(Cost(0, 0, 0)) and all(exceeds(formulas.cost(sizes)) for sizes in calls)
