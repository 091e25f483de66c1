"""The sizes that an axis is padded to. They are fixed, for the sake of the persistent cache."""

from collections.abc import Callable, Iterator, Sequence

#: From a size to that of its bucket.
Ladder = Callable[[int], int]


def coarse(size: int) -> int:
    """1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, ..."""
    return _rounded(size, 2, 32)


def fine(size: int) -> int:
    """1, 2, 4, 8, 16, 32, 48, ..., 128, 160, 192, 224, 256, 320, ..."""
    return _rounded(size, 4, 16)


def roomy(size: int) -> int:
    """For a size that keeps growing."""
    return _power_of_two(size + size // 2)


def ahead(size: int) -> int:
    """The same, where room is costly."""
    return coarse(size + size // 16 + 1)


def chosen(sizes: Sequence[int], beyond: Ladder) -> Ladder:
    """The user's sizes, and another ladder past the last of them."""
    return lambda size: min((n for n in sizes if n >= size), default=0) or beyond(size)


def rungs(ladder: Ladder, low: int, high: int) -> Iterator[int]:
    """The buckets of all sizes from `low` to `high`."""
    while low <= high:
        yield (rung := ladder(low))
        low = rung + 1


def _rounded(size: int, per_octave: int, least_step: int) -> int:
    power = _power_of_two(size)
    step = max(power // (2 * per_octave), min(least_step, power))
    return -(-max(size, 1) // step) * step


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
