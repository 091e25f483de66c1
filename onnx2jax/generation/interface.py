"""The convention that a decoder's inputs and outputs follow, and what is missing if they do not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.support.text import first_few

_PAST, _PRESENT = "past_key_values.", "present."
_NEEDED = ("input_ids", "attention_mask")
_OPTIONAL = ("position_ids", "use_cache_branch")


@dataclass(frozen=True)
class CacheSlot:
    """One tensor of the cache."""

    past: ValueSpec
    present: str
    #: The axis of the positions. The batch is on axis 0.
    axis: int

    def empty_shape(self, batch: int) -> tuple[int, ...]:
        """With no positions. Other sizes that the file leaves open are given as 0 too."""
        sizes = (size if isinstance(size, int) else 0 for size in (self.past.shape or ())[1:])
        return batch, *sizes


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, ValueSpec]
    slots: tuple[CacheSlot, ...]

    @staticmethod
    def of(inputs: Sequence[ValueSpec], outputs: Sequence[ValueSpec]) -> "Interface":
        given = {spec.name: spec for spec in inputs}
        pasts = {name: spec for name, spec in given.items() if name.startswith(_PAST)}
        presents = {name: _PRESENT + name.removeprefix(_PAST) for name in pasts}
        results = {spec.name for spec in outputs}
        problems = [f"it lacks the input {name!r}" for name in _NEEDED if name not in given]
        if not pasts:
            problems.append(f"it lacks inputs named '{_PAST}*'")
        if absent := [name for name in ("logits", *presents.values()) if name not in results]:
            problems.append(f"it lacks the output {first_few(absent, 3)}")
        if unknown := [name for name in given if name not in (*_NEEDED, *_OPTIONAL, *pasts)]:
            problems.append(f"there is no value to give its input {first_few(unknown, 3)}")
        for name in given.keys() & _NEEDED:
            if isinstance(length := (given[name].shape or (None,))[-1], int):
                problems.append(f"its input {name!r} has the fixed length {length}")
        if problems:
            refuse("; ".join(problems))
        slots = (CacheSlot(pasts[name], presents[name], _axis(pasts[name])) for name in pasts)
        return Interface(given, tuple(slots))

    def check_batch(self, batch: int) -> None:
        fixed: Any = (self.inputs["input_ids"].shape or (None,))[0]
        if isinstance(fixed, int) and fixed != batch:
            raise InputError(
                f"the model takes {fixed} prompts at a time, but there are {batch}. Give that "
                "many, or export it with a dynamic batch."
            )


def refuse(problem: str) -> NoReturn:
    raise InputError(
        f"the model cannot generate: {problem}. Export a decoder-only model with dynamic lengths "
        f"that takes input_ids, attention_mask, position_ids and {_PAST}*, and gives logits and "
        f"{_PRESENT}*, as optimum's task text-generation-with-past does."
    )


def _axis(past: ValueSpec) -> int:
    open_axes = [i for i, size in enumerate(past.shape or ()) if i and not isinstance(size, int)]
    if len(open_axes) == 1:
        return open_axes[0]
    if 2 not in open_axes:
        refuse(f"its input {past.name!r}, {past}, has no dynamic axis for the positions")
    return 2
