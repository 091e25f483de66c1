"""What the analysis knows of each value: its bounds, and what 32 bits make of it."""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Node
from onnx2jax.lowering import Weight
from onnx2jax.lowering.values import is_small
from onnx2jax.runtime.narrowing import intervals
from onnx2jax.runtime.narrowing.intervals import ANY, UNIT, ZERO, Interval, hull
from onnx2jax.runtime.shapes import Finding

LONGEST = 2**24  # a sequence or a loop whose length is not known


class Doubt(IntEnum):
    """What the 32-bit program holds where the true value does not fit."""

    NONE = 0
    OPEN_END = 1  # its own largest or smallest integer for the 64-bit one, which means the same
    CLAMPED = 2  # the nearest value that fits
    WRAPPED = 3  # the low bits
    LOST = 4


class Fact(NamedTuple):
    bounds: Interval
    doubt: Doubt = Doubt.NONE
    cause: Node | None = None


class AtRisk(Exception):
    """Its argument completes a sentence with where the result may go wrong."""


class Facts:
    def __init__(self, constants: Mapping[str, Any], findings: Mapping[str, Finding]) -> None:
        self.constants = constants
        self.findings = findings
        self.facts: dict[str, Fact] = {}

    def require(self, node: Node, facts: Sequence[Fact], most: Doubt) -> None:
        for fact in facts:
            if fact.doubt > most and any(name in self.findings for name in node.outputs):
                raise overflow(fact.cause or node)

    def fact(self, name: str) -> Fact:
        if name not in self.facts:
            value = self.value(name)
            self.facts[name] = Fact(held(self.dtype(name))) if value is None else of_array(value)
        return self.facts[name]

    def value(self, name: str) -> Any:
        """The array, if it is known and worth reading."""
        found = self.findings.get(name)
        value = self.constants.get(name, found and found.value)
        value = value.value if isinstance(value, Weight) else value
        if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc":
            return None
        return value if is_small(value) or is_wide(value.dtype) else None

    def dtype(self, name: str) -> dtypes.DType | None:
        return self.findings[name].dtype if name in self.findings else None

    def is_integer(self, name: str) -> bool:
        return name in self.findings and dtypes.is_integer(self.findings[name].dtype)

    def is_computed(self, name: str) -> bool:
        return name in self.findings and not self.findings[name].known

    def size(self, name: str) -> int:
        if name not in self.findings:
            return LONGEST if name else 0
        return count(self.findings[name].shape)

    def length(self, node: Node, axis: Any) -> int:
        """Of the first input along an axis, which may be unknown."""
        found = self.findings.get(node.inputs[0])
        if found is None or axis is None:
            return self.size(node.inputs[0])
        return count(found.shape[np.asarray(axis).item() :][:1])


def overflow(node: Node | None) -> AtRisk:
    subject = f"the integers of {node}" if node else "the state of a loop"
    return AtRisk(f"{subject} may need 64 bits, but get 32")


def merge(facts: Sequence[Fact]) -> Fact:
    worst = max(facts, key=lambda fact: fact.doubt, default=Fact(ZERO))
    doubts = {fact.doubt for fact in facts}
    mixed = worst.doubt == Doubt.WRAPPED and doubts & {Doubt.OPEN_END, Doubt.CLAMPED}
    bounds = hull(*(fact.bounds for fact in facts))
    return Fact(bounds, Doubt.LOST if mixed else worst.doubt, worst.cause)


def of_array(value: dtypes.NDArray) -> Fact:
    core = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    numbers = np.asarray(core, np.float64)
    numbers = numbers[~np.isnan(numbers)]
    bounds = intervals.spanning(numbers.min(), numbers.max()) if numbers.size else ZERO
    # Any other constant that does not fit is refused when the program takes it.
    is_open = is_wide(value.dtype) and not bounds.within(held(value.dtype))
    return Fact(bounds, Doubt.OPEN_END if is_open else Doubt.NONE)


def held(dtype: dtypes.DType | None) -> Interval:
    """What the 32-bit program can hold of this type."""
    if dtype is None or not dtypes.is_integer(dtype):
        return UNIT if dtype == np.bool_ else ANY
    info = jnp.iinfo(f"{dtype.kind}4" if is_wide(dtype) else dtype)
    return intervals.spanning(info.min, info.max)


def is_wide(dtype: dtypes.DType | None) -> bool:
    return dtype is not None and dtype in (np.int64, np.uint64)


def count(shape: Sequence[Any]) -> int:
    """The number of elements. Symbolic sizes count as one long axis together."""
    sizes = [size for size in shape if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else max(math.prod(sizes), LONGEST)
