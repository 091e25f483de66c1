"""Results go to stdout, as text or as JSON. Progress, warnings and errors go to stderr."""

import io
import json
import math
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from onnx2jax.support.text import printable

_QUIET_SECONDS = 2.0
_REMINDER_SECONDS = 10.0


class Report(NamedTuple):
    data: Mapping[str, Any]
    #: Names from the model in it have been through `printable`, `table` or `repr`.
    text: str
    exit_code: int = 0
    #: Follows the text, on stderr.
    remark: str | None = None


def show(report: Report, *, as_json: bool) -> None:
    print(json.dumps(_finite(report.data)) if as_json else report.text, flush=True)
    if report.remark and not as_json:
        note(report.remark)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that number parsers accept."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def paragraph(text: str) -> str:
    """Like `printable`, for a text with line breaks of its own."""
    return "\n".join(map(printable, text.split("\n")))


def note(text: str) -> None:
    with suppress(OSError):  # the result matters more than a note that nobody reads
        if sys.stderr is not None:
            print(paragraph(text), file=sys.stderr, flush=True)


@contextmanager
def attached() -> Iterator[None]:
    """Warnings take one line, and a name that the terminal cannot encode is spelt out."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"onnx2jax: warning: {message}")
        yield


class Progress:
    """Call it with each step's name. A step is announced once it proves slow, and then recalled."""

    def __init__(self) -> None:
        self._ended = threading.Event()

    def __call__(self, step: str) -> None:
        self.end()
        self._ended = threading.Event()
        threading.Thread(target=_announce, args=(step, self._ended), daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def __enter__(self) -> Self:
        self("starting")
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


def _announce(step: str, ended: threading.Event) -> None:
    started = time.monotonic()
    if not ended.wait(_QUIET_SECONDS):
        note(f"{step}...")
        while not ended.wait(_REMINDER_SECONDS):
            note(f"{step}... {time.monotonic() - started:.0f} s")
