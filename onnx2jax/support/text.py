"""Plain text that is safe to print: names, quantities and tables."""

from collections.abc import Sequence


def printable(name: str) -> str:
    """A name from a model's file, with the characters that could steer a terminal spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def shortened(text: str, longest: int) -> str:
    """The text without its middle, if it is too long. Names differ at both ends."""
    kept = (longest - 3) // 2
    return text if len(text) <= longest else f"{text[:kept]}...{text[-kept:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(items: Sequence[str], most: int = 3) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + more


def in_bytes(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: int) -> str:
    return "\n".join(aligned([header, *rows], numeric))


def aligned(rows: Sequence[Sequence[str]], numeric: int = 0) -> list[str]:
    """The first `numeric` columns are aligned to the right, and the rest to the left."""
    lines = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        return "  ".join(c.rjust(w) if i < numeric else c.ljust(w) for i, (c, w) in cells).rstrip()

    return list(map(line, lines))
