"""HTML for notebooks. Every text is escaped here, so callers pass plain strings.

Nothing sets a text or a background colour, which suits both light and dark themes. Styles are
inline, because Jupyter strips style sheets from stored outputs.
"""

import html
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx2jax.support.text import aligned, printable, shortened

_LONGEST = 60
_CELL = "padding:2px 10px;white-space:nowrap"


class Bar(NamedTuple):
    """A cell that draws a share from 0 to 1."""

    share: float


Row: TypeAlias = Sequence[str | Bar]


def report(title: str, summary: str, *parts: str) -> str:
    """A heading over `parts`, which are results of `table` and `folded`."""
    heading = f"<div><strong>{_text(title)}</strong> &nbsp; {html.escape(summary)}</div>"
    # The classes keep MathJax from reading dollar signs in names as formulas.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
        f"{heading}{''.join(parts)}</div>"
    )


def table(header: Sequence[str], rows: Sequence[Row], numeric: int) -> str:
    """The first `numeric` columns are aligned to the right, and the rest to the left.

    A column that is empty in every row is left out.
    """
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]

    def line(tag: str, row: Row) -> str:
        cells = (
            f'<{tag} style="{_CELL};text-align:{"right" if index < numeric else "left"}">'
            f"{_content(row[index])}</{tag}>"
            for index in used
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        '<table style="margin:6px 0;border-collapse:collapse;table-layout:auto">'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def folded(label: str, part: str) -> str:
    """A part that stays hidden until its label is clicked."""
    return f'<details><summary style="cursor:pointer">{_text(label)}</summary>{part}</details>'


def nested(label: str, part: str) -> str:
    """As `folded`, for a level of a tree. Its label is never shortened."""
    return (
        f'<details><summary style="cursor:pointer">{_whole(label)}</summary>'
        f'<div style="margin-left:1.2em">{part}</div></details>'
    )


def listing(rows: Sequence[Sequence[str]]) -> str:
    """Aligned rows of names that a reader may want to copy, so they are never shortened."""
    lines = "\n".join(map(_whole, aligned(rows)))
    return f'<pre style="margin:2px 0">{lines}</pre>'


def _content(cell: str | Bar) -> str:
    if isinstance(cell, str):
        return _text(cell)
    width = max(round(80 * cell.share), 1)
    return f'<div style="width:{width}px;height:9px;background-color:#4a90d9"></div>'


def _text(text: str) -> str:
    return html.escape(shortened(printable(text), _LONGEST))


def _whole(text: str) -> str:
    return html.escape(printable(text))
