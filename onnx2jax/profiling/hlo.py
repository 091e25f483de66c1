"""Tracing XLA's kernels back to ONNX nodes, through the names in the optimised HLO."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.\-]+) = ")
_SCOPE = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_CALLEE = re.compile(r"calls=%?([\w.\-]+)")
_METHOD = re.compile(r"/method=(\w+)")
_CONTAINER = re.compile(r" (?:while|conditional|call)\(")


class KernelOrigin(NamedTuple):
    labels: frozenset[str]
    methods: frozenset[str]


def kernel_origins(text: str, labels: Container[str]) -> dict[str, KernelOrigin]:
    """The nodes behind each instruction, and the tactics that they chose.

    Loops and branches are left out, since the kernels within them are timed themselves.
    """
    bodies: dict[str, list[str]] = {}
    lines: dict[str, str] = {}
    body: list[str] = []
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            body = bodies.setdefault(header[1], [])
        elif instruction := _INSTRUCTION.match(line):
            body.append(line)
            lines[instruction[1]] = line

    def scopes(line: str) -> Iterator[str]:
        # XLA merges equal constants, so their names say nothing of the kernel that they are in.
        if " constant(" not in line and " broadcast(" not in line:
            yield from _SCOPE.findall(line)
        for callee in _CALLEE.findall(line):
            for inner in bodies.get(callee, ()):
                yield from scopes(inner)

    origins = {}
    for name, line in lines.items():
        if not _CONTAINER.search(line):
            found = set(scopes(line)) or set(_SCOPE.findall(line))
            nodes = frozenset(filter(None, (_label(scope, labels) for scope in found)))
            origins[name] = KernelOrigin(nodes, frozenset(_METHOD.findall(" ".join(found))))
    return origins


def _label(scope: str, labels: Container[str]) -> str | None:
    """The innermost node in a path of scopes. Labels have slashes too, so try every stretch."""
    # HLO text writes quotes, and each byte outside ASCII, as C escapes.
    scope = scope.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    parts = scope.split("/")[1:-1]
    for stop in range(len(parts), 0, -1):
        for start in range(stop):
            if (candidate := "/".join(parts[start:stop])) in labels:
                return candidate
    return None
