"""The padded traces of one step, and which of them serves which true lengths.

One trace serves all lengths of most models. Another is needed where the graph makes a choice by a
length, as Phi-3 does between two rotary tables.
"""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.generation.steps import Lengths
from onnx2jax.lowering import NeedsHost
from onnx2jax.padding import NoRule
from onnx2jax.runtime.tracing import Trace

_MOST_VARIANTS = 8
#: The variant of lengths that none serves.
UNSERVED = -1


class Choice(NamedTuple):
    """For each of some lengths: the variant, and the true sizes as it takes them."""

    variant: Any
    words: Any


class Variants:
    def __init__(self, obstacle: str | None) -> None:
        self.traces: list[Trace] = []
        #: Why the step cannot be padded, if so.
        self.obstacle = obstacle
        self._lock = threading.Lock()
        self._served = lru_cache(1 << 12)(partial(_served, self.traces))

    def chosen(
        self, cases: Iterable[Lengths], trace: Callable[[Lengths], Trace]
    ) -> tuple[Choice, Exception | None]:
        """`trace` makes a variant for some lengths. The error is the first that it has raised.

        A model that refuses one length refuses the next too, so a run of them is tried once.
        """
        found: list[tuple[int, NDArray] | None] = []
        errors = []
        for lengths in cases:
            if not self._served(lengths, len(self.traces)) and (not found or found[-1]):
                try:
                    self._add(lengths, trace)
                except (Onnx2JaxError, ValueError) as error:
                    errors.append(error)
            found.append(self._served(lengths, len(self.traces)))
        room = max((served[1].size for served in found if served), default=0)
        variants = np.array([served[0] if served else UNSERVED for served in found], np.int32)
        words = np.zeros((len(found), room), np.int32)
        for own, served in zip(words, found, strict=True):
            if served:
                own[: served[1].size] = served[1]
        return Choice(variants, words), next(iter(errors), None)

    def _add(self, lengths: Lengths, trace: Callable[[Lengths], Trace]) -> None:
        with self._lock:
            if self.obstacle or self._served(lengths, len(self.traces)):
                return
            try:
                if len(self.traces) == _MOST_VARIANTS:
                    raise NoRule(f"makes more than {_MOST_VARIANTS} choices by the length")
                if _served([traced := trace(lengths)], lengths, 1):
                    self.traces.append(traced)
            except NoRule as obstacle:
                self.obstacle = str(obstacle)
            except NeedsHost as need:
                self.obstacle = f"{need.nodes[0] if need.nodes else 'the model'} {need.reason}"


def _served(traces: list[Trace], lengths: Lengths, count: int) -> tuple[int, NDArray] | None:
    """By one of the first `count` traces."""
    for index, trace in enumerate(traces[:count]):
        if trace.formulas and (solution := trace.formulas.solve(lengths)):
            return index, solution.words
    return None
