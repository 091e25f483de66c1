"""Attributes: their types, those that name a behaviour, and those that operators share."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

from onnx2jax.lowering.registry import Function

Key = TypeVar("Key")
Value = TypeVar("Value")
Floats: TypeAlias = Sequence[float]
Ints: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]


def require_one_of(attribute: str, given: Key, allowed: Collection[Key]) -> None:
    if given not in allowed:
        raise ValueError(f"{attribute} must be one of {list(allowed)}, but it is {given!r}")


def choose(attribute: str, given: Key, behaviours: Mapping[Key, Value]) -> Value:
    require_one_of(attribute, given, behaviours)
    return behaviours[given]


def with_attributes_of(source: Callable[..., object]) -> Callable[[Function], Function]:
    """Say that a function hands its `**attributes` to `source`, so they are checked at load."""

    def declare(function: Function) -> Function:
        *own, _ = inspect.signature(function).parameters.values()
        shared = inspect.signature(source).parameters.values()
        keywords = [p for p in shared if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        vars(function)["__signature__"] = inspect.Signature([*own, *keywords])
        return function

    return declare
