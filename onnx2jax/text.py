"""Plain-text tables that are safe to print."""

from collections.abc import Sequence


def printable(name: str) -> str:
    """A name from a model's file, with the characters that could steer a terminal spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: int) -> str:
    """The first `numeric` columns are aligned to the right, and the rest to the left."""
    lines = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        return "  ".join(c.rjust(w) if i < numeric else c.ljust(w) for i, (c, w) in cells).rstrip()

    return "\n".join(map(aligned, lines))
