"""Finding the constraint under which a node that has failed would run, by trying it again."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import jax

from onnx2jax.api.exporting import operands
from onnx2jax.ir import Node
from onnx2jax.lowering.context import Run
from onnx2jax.sizes.symbolic.constraints import Constraints
from onnx2jax.sizes.symbolic.formulas import parse
from onnx2jax.sizes.symbolic.sizes import Attempt, Retrace, Size, is_satisfiable

_COMPARISON = re.compile(r"comparison '(.+?)' ([<>]=?) '(.+?)' is inconclusive")
_SHAPE = re.compile(r"(?<!\w)\(((?:[^()]|\([^()]*\))+)\)")
_MOST_PAIRS = 28


def cure(
    attempt: Attempt, node: Node, inputs: list[Any], run: Run, error: Exception
) -> Constraints | None:
    """None if no constraint helps."""
    if node.subgraphs:
        return None
    if comparison := _open_comparison(error):
        return _decided(attempt, inputs, run, comparison)
    if node.lowering.elementwise:
        pairs = [*_mismatches([x.shape for x in inputs if x is not None], broadcast=True)]
    elif len(node.file_nodes) == 1:  # the runner tries the parts of a fused node one by one
        pairs = _to_equate(attempt, inputs, run, error)
    else:
        return None
    return next(filter(None, (_equated(attempt, *pair) for pair in pairs)), None)


def _open_comparison(error: BaseException | None) -> str | None:
    """The comparison that JAX could not decide, as an expression that is at least 0 or is not."""
    while error is not None:
        if found := _COMPARISON.search(str(error)):
            a, operator, b = found.groups()
            larger, smaller = (a, b) if operator in (">=", "<") else (b, a)
            return _difference(larger, smaller)
        error = error.__cause__
    return None


def _difference(a: str, b: str) -> str:
    first, second = jax.export.symbolic_shape(f"{a}, {b}")
    return str(first - second)


def _decided(attempt: Attempt, inputs: list[Any], run: Run, gap: str) -> Constraints | None:
    """With the one outcome of a comparison that lets the node run.

    If both do, the lowering chooses by it, and to take either would refuse good inputs.
    """
    known, outcomes = attempt.constraints, (gap, _difference("-1", gap))
    if proved := [x for x in outcomes if known.proves(known.simplified(parse(x)))]:
        return known.with_bound(proved[0])

    def runs_if(outcome: str) -> bool:
        if not (constraints := known.with_bound(outcome)) or not is_satisfiable(constraints):
            return False
        trial = Attempt(replace(constraints, emptiable=frozenset()))
        with trial.active():
            return _is_curable(_failure(inputs, run, lambda x: trial.size(parse(str(x)))))

    viable = [*filter(runs_if, outcomes)]
    return known.with_nonnegative(known.simplified(parse(viable[0]))) if len(viable) == 1 else None


def _to_equate(
    attempt: Attempt, inputs: list[Any], run: Run, error: Exception
) -> list[tuple[Size, Size]]:
    """Pairs of sizes whose equality lets the node run, and of which it needs every one."""

    def failure(kept: Mapping[Size, Size]) -> Exception | None:
        def change(size: Size) -> Size:
            return change(kept[size]) if size in kept else size

        with trial.active():
            error = _failure(inputs, run, change)
        return None if _is_curable(error) else error

    trial = copy(attempt)
    trial.constraints = replace(attempt.constraints, emptiable=frozenset())
    symbolic, kept = operands.symbolic_sizes(inputs), dict[Size, Size]()
    left: Exception | None = error
    while left is not None:
        before = len(kept)
        for a, b in _suspects(attempt, str(left), symbolic):
            new, old = sorted((a, b), key=lambda x: symbolic.index(x) if x in symbolic else -1)
            if old in symbolic and not kept.keys() & {a, b} and _equated(attempt, a, b):
                kept[old] = new
        if len(kept) == before:
            break
        left = failure(kept)
    if left is not None:  # the error does not show the shapes, so it is down to trying
        pairs = (pair for pair in itertools.combinations(symbolic, 2) if _equated(attempt, *pair))
        cures = ((a, b) for a, b in itertools.islice(pairs, _MOST_PAIRS) if not failure({b: a}))
        return list(itertools.islice(cures, 1))
    for old in list(kept):
        if not failure(fewer := {key: new for key, new in kept.items() if key != old}):
            kept = fewer
    return list(kept.items())


def _suspects(attempt: Attempt, message: str, symbolic: list[Size]) -> list[tuple[Size, Size]]:
    """Sizes that an error sets against each other. Some may be ones that the lowering computed."""
    shapes = []
    for text in _SHAPE.findall(message):
        with suppress(ValueError, SyntaxError):
            shape = jax.export.symbolic_shape(text, scope=attempt.scope)
            if all(parse(str(size)).variables <= attempt.constraints.variables for size in shape):
                shapes.append(shape)
    if len(shapes) > 1:
        return list(_mismatches(shapes, broadcast="broadcast" in message))
    named = (x for x in symbolic if re.search(rf"(?<!\w){re.escape(str(x))}(?!\w)", message))
    return list(itertools.combinations(named, 2))


def _mismatches(shapes: list[Sequence[Size]], *, broadcast: bool) -> Iterator[tuple[Size, Size]]:
    for x, y in itertools.combinations(shapes, 2):
        aligned = zip(reversed(x), reversed(y), strict=False)
        yield from ((a, b) for a, b in aligned if a != b and not (broadcast and 1 in (a, b)))


def _is_curable(error: Exception | None) -> bool:
    """Whether a trial has got as far as a need that a further constraint may meet."""
    return error is None or isinstance(error, Retrace) or bool(_open_comparison(error))


def _equated(attempt: Attempt, a: Size, b: Size) -> Constraints | None:
    return attempt.constraints.with_equal(attempt.formula(a), attempt.formula(b), alias=True)


def _failure(inputs: list[Any], run: Run, change: Callable[[Size], Size]) -> Exception | None:
    def trial() -> None:
        run(operands.stand_in(inputs, change))

    try:
        jax.eval_shape(trial)
    except Exception as error:
        return error
    return None
