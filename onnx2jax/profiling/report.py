"""A profile, and its forms: tables in text and HTML, JSON, and a trace."""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from onnx2jax.support import files, markup
from onnx2jax.support.text import counted, in_bytes, shortened, table

_Line: TypeAlias = tuple[float, tuple[str, ...]]  # seconds, and the cells that say of what

_ROWS_IN_TEXT = 20
_ROWS_IN_HTML = 10
_LONGEST_NAME = 60
_GROUP_COLUMNS = ("MFLOP", "GFLOP/s", "ops", "method", "shape", "first node")
_MEANINGS = {
    "weights": "as the file has them",
    "packed_weights": "as the device has them",
    "temporaries": "scratch space during a call",
    "outputs": "the results of a call",
    "intermediates": "if every node's result had its own buffer",
    "saved_by_reuse": "what fusion and shared buffers save of that",
}


@dataclass(frozen=True)
class Group:
    """The kernels that compute the same nodes. XLA fuses, so there are often several nodes."""

    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    seconds: float
    shape: tuple[int, ...] | None  # of the last node's first output
    flops: int
    method: str  # the kernel of a convolution, a product or attention

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Memory:
    """Sizes in bytes. Print it to see what each means."""

    weights: int
    packed_weights: int
    temporaries: int
    outputs: int
    intermediates: int

    @property
    def saved_by_reuse(self) -> int:
        return max(self.intermediates - self.temporaries - self.outputs, 0)

    def __repr__(self) -> str:
        rows = [(in_bytes(size), *_explained(name)) for name, size in _sizes(self).items()]
        return table(("size", "memory", ""), rows, numeric=1)

    def _repr_html_(self) -> str:
        in_use = self.packed_weights + self.temporaries + self.outputs
        return markup.report(
            "Memory", f"{in_bytes(in_use)} on the device in a call", _memory_table(self)
        )


def _memory_table(memory: Memory) -> str:
    sizes = _sizes(memory)
    largest = max(*sizes.values(), 1)
    rows = [(in_bytes(n), markup.Bar(n / largest), *_explained(k)) for k, n in sizes.items()]
    return markup.table(("size", "", "memory", ""), rows, numeric=1)


def _sizes(memory: Memory) -> dict[str, int]:
    return {name: getattr(memory, name) for name in _MEANINGS}


@dataclass(frozen=True, repr=False)
class Profile:
    """Where one call spends its time and memory. Print it for a summary."""

    #: The time of a whole call. Kernels may overlap, so theirs can add up to more.
    seconds: float
    #: Slowest first.
    groups: tuple[Group, ...]
    memory: Memory
    _trace: list[dict[str, Any]] = field(compare=False)

    @property
    def by_op_type(self) -> dict[str, float]:
        """Seconds by operator, slowest first. A group's time is shared equally by its nodes."""
        totals: dict[str, float] = defaultdict(float)
        for group in self.groups:
            for op_type in group.op_types or ("(copies)",):
                totals[op_type] += group.seconds / max(len(group.op_types), 1)
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the trace, ready for `json.dumps`."""
        return {
            "seconds": self.seconds,
            "groups": [
                {**asdict(g), "gflops_per_second": g.gflops_per_second} for g in self.groups
            ],
            "by_op_type": self.by_op_type,
            "memory": _sizes(self.memory),
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels' timeline as JSON that ui.perfetto.dev opens."""
        with files.replacing(path) as file:
            file.write(json.dumps({"traceEvents": self._trace}).encode())

    def __repr__(self) -> str:
        def timed(lines: list[_Line], header: tuple[str, ...], numeric: int) -> str:
            lines = _first(_ROWS_IN_TEXT, lines, len(header))
            rows = [(*self._time(seconds), *cells) for seconds, cells in lines]
            return table(("ms", "%", *header), rows, numeric + 2)

        parts = (
            f"{self.seconds * 1e3:.3f} ms a call",
            timed(self._group_lines(), _GROUP_COLUMNS, numeric=2),
            timed(self._op_type_lines(), ("op type",), numeric=0),
            str(self.memory),
        )
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        def timed(lines: list[_Line], header: tuple[str, ...], numeric: int) -> str:
            lines = _first(_ROWS_IN_HTML, lines, len(header))
            longest = max((seconds for seconds, _ in lines), default=0) or 1.0
            rows: list[markup.Row] = [
                (*self._time(s), markup.Bar(s / longest), *cells) for s, cells in lines
            ]
            return markup.table(("ms", "%", "", *header), rows, numeric + 2)

        groups = counted(len(self.groups), "group")
        return markup.report(
            "Profile",
            f"{self.seconds * 1e3:.3f} ms a call · {groups} of fused nodes",
            timed(self._group_lines(), _GROUP_COLUMNS, numeric=3),
            markup.folded("By operator", timed(self._op_type_lines(), ("op type",), numeric=0)),
            markup.folded("Memory", _memory_table(self.memory)),
        )

    def _group_lines(self) -> list[_Line]:
        return [(group.seconds, _details(group)) for group in self.groups]

    def _op_type_lines(self) -> list[_Line]:
        return [(seconds, (name,)) for name, seconds in self.by_op_type.items()]

    def _time(self, seconds: float) -> tuple[str, str]:
        total = sum(group.seconds for group in self.groups) or 1.0
        return f"{seconds * 1e3:.3f}", f"{100 * seconds / total:.1f}"


def _first(count: int, lines: list[_Line], columns: int) -> list[_Line]:
    """The first lines, and one that adds up the others."""
    rest = lines[count:]
    summed = sum(seconds for seconds, _ in rest), (*[""] * (columns - 1), f"{len(rest)} more")
    return lines[:count] + [summed] * bool(rest)


def _explained(size: str) -> tuple[str, str]:
    return size.replace("_", " "), _MEANINGS[size]


def _details(group: Group) -> tuple[str, ...]:
    ops = "+".join(group.op_types[:4]) + "+..." * (len(group.op_types) > 4)
    return (
        f"{group.flops / 1e6:.1f}" if group.flops else "",
        f"{group.gflops_per_second:.0f}" if group.flops else "",
        ops or "(copies)",
        group.method,
        "" if group.shape is None else "x".join(map(str, group.shape)),
        shortened(group.nodes[0], _LONGEST_NAME) if group.nodes else "",
    )
