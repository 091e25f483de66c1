"""Reading attributes that name one of several behaviours."""

from collections.abc import Collection, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def require(attribute: str, given: Key, allowed: Collection[Key]) -> None:
    if given not in allowed:
        raise ValueError(f"{attribute} must be one of {list(allowed)}, but it is {given!r}")


def choose(attribute: str, given: Key, behaviours: Mapping[Key, Value]) -> Value:
    require(attribute, given, behaviours)
    return behaviours[given]
