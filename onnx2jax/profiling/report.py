"""A profile, and its forms: a table, JSON, and a trace."""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from onnx2jax import files
from onnx2jax.text import table

_SHOWN = 20


@dataclass(frozen=True)
class Group:
    """The kernels that compute the same nodes. XLA fuses, so there are often several nodes."""

    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    seconds: float
    shape: tuple[int, ...] | None  # of the last node's first output
    flops: int
    method: str  # how a convolution is computed

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Memory:
    """Sizes in bytes."""

    weights: int  # as the file has them
    packed_weights: int  # as the device has them
    temporaries: int
    outputs: int
    intermediates: int  # all the nodes' results, if each had a buffer of its own

    @property
    def saved_by_reuse(self) -> int:
        return max(self.intermediates - self.temporaries - self.outputs, 0)

    def __str__(self) -> str:
        sizes = {**asdict(self), "saved_by_reuse": self.saved_by_reuse}
        rows = [(f"{size / 1e6:.1f}", name.replace("_", " ")) for name, size in sizes.items()]
        return table(("MB", "memory"), rows, numeric=1)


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
            "memory": {**asdict(self.memory), "saved_by_reuse": self.memory.saved_by_reuse},
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels' timeline as JSON that ui.perfetto.dev opens."""
        with files.replacing(path) as file:
            file.write(json.dumps({"traceEvents": self._trace}).encode())

    def __repr__(self) -> str:
        total = sum(group.seconds for group in self.groups) or 1.0

        def time(seconds: float) -> tuple[str, str]:
            return f"{seconds * 1e3:.3f}", f"{100 * seconds / total:.1f}"

        groups = [(*time(group.seconds), *_details(group)) for group in self.groups[:_SHOWN]]
        if rest := self.groups[_SHOWN:]:
            seconds = sum(group.seconds for group in rest)
            groups.append((*time(seconds), "", "", "", "", "", f"{len(rest)} more"))
        header = ("ms", "%", "MFLOP", "GFLOP/s", "ops", "method", "shape", "first node")
        op_types = [(*time(seconds), name) for name, seconds in self.by_op_type.items()]
        parts = (
            f"{self.seconds * 1e3:.3f} ms a call",
            table(header, groups, numeric=4),
            table(("ms", "%", "op type"), op_types, numeric=2),
            str(self.memory),
        )
        return "\n\n".join(parts)


def _details(group: Group) -> tuple[str, ...]:
    ops = "+".join(group.op_types[:4]) + "+..." * (len(group.op_types) > 4)
    return (
        f"{group.flops / 1e6:.1f}" if group.flops else "",
        f"{group.gflops_per_second:.0f}" if group.flops else "",
        ops or "(copies)",
        group.method,
        "" if group.shape is None else "x".join(map(str, group.shape)),
        group.nodes[0] if group.nodes else "",
    )
