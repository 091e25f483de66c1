"""Noticing when 32-bit arithmetic, which a caller's transformation imposes, may change results.

Each value gets bounds, and an integer whose bounds pass 32 bits is in doubt. That alone is no cause
to warn: a later Clip or mask may settle it, and a valid index fits whatever its bounds say. The
warning comes when any other node reads a value in doubt, or the model returns it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Graph, Node
from onnx2jax.lowering import Weight
from onnx2jax.lowering.values import is_small
from onnx2jax.runtime import intervals
from onnx2jax.runtime.intervals import ANY, UNIT, ZERO, Interval, hull
from onnx2jax.runtime.shapes import Finding

_LONGEST = 2**24  # a sequence or a loop whose length is not known

# A graph cannot tell the sum of a mask from a sum of any integers, but an input's name can.
_BY_NAME = {
    "mask": UNIT,
    "position|pos|index|indices|idx|length|len|seqlen|shape": Interval(-_LONGEST, _LONGEST),
    "id|token|label|offset|step|size": Interval(_LONGEST - 2**31, 2**31 - 1 - _LONGEST),
}

_ALL, _FIRST = slice(None), slice(1)
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand")
# Each element of the first output is an element of these inputs. Integers among the others are
# indices, sizes or axes.
_MOVES = {
    **dict.fromkeys(_RESHAPES, _FIRST),
    **dict.fromkeys(("Slice", "Split", "Tile", "Compress", "BoundedCompress", "Trilu"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReverseSequence"), _FIRST),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "CenterCropPad"), _FIRST),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SplitToSequence"), _FIRST),
    **dict.fromkeys(("ConcatFromSequence", "Optional", "OptionalGetElement"), _FIRST),
    **dict.fromkeys(("Concat", "SequenceConstruct"), _ALL),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "Pad"), slice(0, 3, 2)),
    **dict.fromkeys(("SequenceInsert", "TensorScatter"), slice(2)),
    "Where": slice(1, 3),
    "OneHot": slice(2, 3),
    "ai.onnx.ml.ArrayFeatureExtractor": _FIRST,
}
_PADS_WITH_ZERO = {"Pad", "Trilu", "CenterCropPad", "BoundedCompress"}
# These choose among their inputs by size.
_SELECTIONS = {
    **dict.fromkeys(("Max", "Min", "Clip", "Relu"), _ALL),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "TopK", "BoundedTopK"), _FIRST),
    **dict.fromkeys(("Unique", "BoundedUnique"), _FIRST),
}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_POSITIONS = {"ArgMax", "ArgMin", "NonZero", "BoundedNonZero", "MaxPool", "Multinomial"}
_POSITIONS |= {"NonMaxSuppression", "BoundedNonMaxSuppression"}
_SHAPE_READERS = {"Shape", "Size", "SequenceLength", "OptionalHasElement", "EyeLike"}
# Their 64-bit inputs are indices.
_LOOKUPS = {"RotaryEmbedding", "EmbedLayerNormalization", "GatherBlockQuantized", "RoiAlign"}
_LOOKUPS |= {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "MaxUnpool"}
_THROUGH_FLOATS = {"ReduceL2", "ReduceLogSum", "ReduceLogSumExp"}
# The low 32 bits of the result depend only on those of the operands.
_MODULAR = {"Add", "Sub", "Mul", "Neg", "Sum", "CumSum", "ReduceSum", "ReduceSumSquare", "MatMul"}
_MODULAR |= {"ReduceProd", "CumProd", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}


class _Doubt(IntEnum):
    """What the 32-bit program holds where the true value does not fit."""

    NONE = 0
    OPEN_END = 1  # its own largest or smallest integer for the 64-bit one, which means the same
    CLAMPED = 2  # the nearest value that fits
    WRAPPED = 3  # the low bits
    LOST = 4


class _Fact(NamedTuple):
    bounds: Interval
    doubt: _Doubt = _Doubt.NONE
    cause: Node | None = None


class _AtRisk(Exception):
    """Its argument completes a sentence with where the result may go wrong."""


def narrowing_risk(
    graph: Graph, constants: Mapping[str, Any], findings: Mapping[str, Finding]
) -> str | None:
    """A warning about the first node at risk, if there is one."""
    try:
        _Analysis(constants, findings).check(graph)
    except _AtRisk as risk:
        return (
            f"{risk} under a JAX transformation while x64 is off. For exact results, run the "
            "transformation inside `with jax.enable_x64(True):`."
        )
    return None


class _Analysis:
    def __init__(self, constants: Mapping[str, Any], findings: Mapping[str, Finding]) -> None:
        self.constants = constants
        self.findings = findings
        self.facts: dict[str, _Fact] = {}

    def check(self, graph: Graph) -> None:
        for node in graph.walk():
            self._check_floats(node)
        indices = self._index_bounds(graph)
        inputs = [self._input(name, indices.get(name, ANY)) for name in graph.inputs]
        for fact in self._run(graph, inputs):
            if fact.doubt > _Doubt.OPEN_END:
                raise _overflow(fact.cause)

    def _check_floats(self, node: Node) -> None:
        if node.op_type in _SHAPE_READERS or not any(map(self._is_computed, node.outputs)):
            return
        takes_root = node.op_type == "Pow" and not self._is_integer(node.inputs[1])
        if (takes_root or node.op_type in _THROUGH_FLOATS) and self._is_integer(node.outputs[0]):
            raise _AtRisk(f"{node} computes in float64, but in float32")
        rounds = node.op_type in ("Cast", "CastLike") and self._dtype(node.outputs[0]) == np.float32
        for name in node.outputs if rounds else (*node.outputs, *node.inputs):
            if (dtype := self._dtype(name)) is not None and dtype in (np.float64, np.complex128):
                narrow = "float32" if dtype == np.float64 else "complex64"
                raise _AtRisk(f"{node} computes in {dtype}, but in {narrow}")

    def _index_bounds(self, graph: Graph) -> dict[str, Interval]:
        """A value that indexes a table is smaller than the table, or the call is invalid anyway."""
        bounds: dict[str, Interval] = {}
        for node in reversed(graph.nodes):
            if node.operator == "Gather" and (table := self.findings.get(node.inputs[0])):
                size = _count(table.shape[node.attributes.get("axis", 0) :][:1])
                bounds[node.inputs[1]] = Interval(-size, size)
            elif node.operator in _RESHAPES and node.outputs[0] in bounds:
                bounds[node.inputs[0]] = bounds[node.outputs[0]]
        return bounds

    def _input(self, name: str, as_index: Interval) -> _Fact:
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        named = (
            x for key, x in _BY_NAME.items() if re.search(rf"(?<![a-z])({key})s?(?![a-z])", words)
        )
        by_name = next((x for x in named if self._is_integer(name) or x == UNIT), ANY)
        lows, highs = zip(by_name, as_index, _held(self._dtype(name)), strict=True)
        return _Fact(Interval(max(lows), min(highs)))

    def _run(self, graph: Graph, inputs: Sequence[_Fact]) -> list[_Fact]:
        given = zip(graph.inputs, inputs, strict=False)
        self.facts.update((name, fact) for name, fact in given if self._value(name) is None)
        for node in graph.nodes:
            if any(name and self._value(name) is None for name in node.outputs):
                facts = self._nested(node) if node.subgraphs else self._results(node)
                for name, fact in zip(node.outputs, facts, strict=False):
                    self.facts[name] = self._settled(fact, name, node)
        return [self._fact(name) for name in graph.outputs]

    def _settled(self, fact: _Fact, name: str, node: Node) -> _Fact:
        """The fact, given the dtype. A rule's doubt only holds if the bounds do not fit."""
        dtype = self._dtype(name)
        if dtype is None:  # a sequence, or a branch that these shapes never take
            return fact if fact.cause or fact.doubt == _Doubt.OPEN_END else _Fact(fact.bounds)
        fits = fact.bounds.within(_held(dtype))
        if not _is_wide(dtype):
            return _Fact(fact.bounds if fits else _held(dtype))
        if fact.doubt == _Doubt.NONE:
            return _Fact(fact.bounds if fits else _held(dtype))
        if fits and (fact.doubt < _Doubt.LOST or fact.cause is None):
            return _Fact(fact.bounds)
        return fact if fact.doubt == _Doubt.OPEN_END else fact._replace(cause=fact.cause or node)

    def _results(self, node: Node) -> list[_Fact]:
        op = node.operator if node.domain == "ai.onnx.ml" else node.op_type
        size = max(map(self._size, node.inputs), default=0)
        counts = [_Fact(Interval(0, size))] * len(node.outputs)  # or positions
        if op in _SHAPE_READERS:
            return counts
        if op in _LOOKUPS:
            return [_Fact(ANY)] * len(node.outputs)
        if op in ("Cast", "CastLike"):
            return [self._cast(node)]
        if op in _MOVES and node.attributes.get("reduction", "none") in ("none", "max", "min"):
            moved = [self._fact(name) for name in node.inputs[_MOVES[op]] if name]
            if node.attributes.get("reduction") in ("max", "min"):
                self._require(node, moved, _Doubt.CLAMPED)
            if op in ("OneHot", "Trilu"):  # any index is valid for these
                self._require(node, [*map(self._fact, node.inputs[:2])], _Doubt.CLAMPED)
            if op in _PADS_WITH_ZERO:
                moved.append(_Fact(intervals.spanning(node.attributes.get("value", 0))))
            return [_merged(moved)] * (len(node.outputs) if op == "Split" else 1) + counts
        if op in _SELECTIONS:
            return [self._selected(node, node.inputs[_SELECTIONS[op]]), *counts]
        operands = [self._fact(name) for name in node.inputs if name]
        if op in _COMPARISONS:
            # Two values that are both cut short may seem equal.
            alone = sum(fact.doubt == _Doubt.CLAMPED for fact in operands) < 2
            inside = all(x.doubt or x.bounds.magnitude < 2**31 - 1 for x in operands)
            has_end = any(fact.doubt == _Doubt.OPEN_END for fact in operands)
            safe = alone and inside and not has_end
            self._require(node, operands, _Doubt.CLAMPED if safe else _Doubt.OPEN_END)
            return [_Fact(UNIT)]
        if op in ("Range", "BoundedRange"):
            self._require(node, operands, _Doubt.NONE)
            return [_merged(operands[:2]), _Fact(Interval(0, _LONGEST))]
        if op in _POSITIONS:
            self._require(node, operands, _Doubt.OPEN_END)
            values = [operands[0]] if op == "MaxPool" else []
            axis = self._length(node, node.attributes.get("axis", 0)) if op[:3] == "Arg" else size
            return [*values, _Fact(Interval(-1, axis)), *counts]
        return self._computed(node, operands)

    def _computed(self, node: Node, operands: Sequence[_Fact]) -> list[_Fact]:
        shifts_left = node.op_type == "BitShift" and node.attributes["direction"] == "LEFT"
        modular = node.op_type in _MODULAR or shifts_left
        self._require(
            node, operands[shifts_left:] if shifts_left or not modular else (), _Doubt.NONE
        )
        bounds = self._bounds(node, [fact.bounds for fact in operands])
        if bounds is None:
            # Labels and the like are as narrow as the tables that they come from.
            computes = node.domain != "ai.onnx.ml" and any(
                _is_wide(self._dtype(x)) for x in node.inputs
            )
            same = computes and _is_wide(self._dtype(node.inputs[0]))
            return [_Fact(ANY, _Doubt.LOST if same else _Doubt.NONE)] * len(node.outputs)
        doubted = [fact for fact in operands if fact.doubt]
        cause = next((fact.cause for fact in doubted if fact.cause), node if doubted else None)
        wraps = modular and all(fact.doubt == _Doubt.WRAPPED for fact in doubted)
        return [_Fact(bounds, _Doubt.WRAPPED if wraps else _Doubt.LOST, cause)]

    def _bounds(self, node: Node, operands: Sequence[Interval]) -> Interval | None:
        if node.domain:
            return None
        x, is_integer = hull(*operands[:1]), self._is_integer(node.outputs[0])
        terms = self._size(node.inputs[0]) // max(self._size(node.outputs[0]), 1) if operands else 0
        match node.op_type:
            case "Div" if is_integer:
                return intervals.divide_integers(*operands)
            case "BitShift" if node.attributes["direction"] == "LEFT":
                return intervals.multiply(x, intervals.power(Interval(2, 2), operands[1]))
            case "BitShift":
                return hull(x, ZERO)
            case "ReduceSum":
                return intervals.total(x, terms)
            case "ReduceL1":
                return intervals.total(intervals.absolute(x), terms)
            case "ReduceSumSquare":
                return intervals.total(intervals.multiply(x, x), terms)
            case "ReduceMean":
                if is_integer and intervals.total(x, terms).magnitude >= 2**31:
                    raise _overflow(node)
                return x
            case "CumSum":
                return intervals.total(x, self._length(node, self._value(node.inputs[1])))
            case "ReduceProd" | "CumProd" if x.magnitude <= 1:
                return hull(x, UNIT)
            case "MatMul":
                return intervals.total(intervals.multiply(*operands), self._length(node, -1))
            case "ScatterElements" | "ScatterND" if node.attributes["reduction"] == "add":
                return intervals.add(x, intervals.total(operands[2], self._size(node.inputs[2])))
            case "ConstantOfShape":
                return _of_array(np.asarray(node.attributes.get("value", 0))).bounds
            case "Mod" if is_integer:
                low, high = intervals.RULES["Mod"](*operands)
                return Interval(min(low + 1, 0), max(high - 1, 0))
        rule = intervals.RULES.get(node.op_type)
        return rule(*operands) if rule else None

    def _cast(self, node: Node) -> _Fact:
        fact, source = self._fact(node.inputs[0]), self._dtype(node.inputs[0])
        target = self._dtype(node.outputs[0])
        if source is None or target is None or source == target:
            return fact
        if target == np.bool_:
            self._require(node, [fact], _Doubt.CLAMPED)
            return _Fact(UNIT)
        if not dtypes.is_integer(target):
            self._require(node, [fact], _Doubt.NONE)
            # Rounding may make a value larger.
            growth = 1 + float(jnp.finfo(target).eps) if dtypes.is_float(target) else 1
            return _Fact(
                hull(fact.bounds, intervals.multiply(fact.bounds, Interval(growth, growth)))
            )
        if dtypes.is_float(source):
            is_signed = target == np.int64
            return _Fact(intervals.whole(fact.bounds), _Doubt.CLAMPED if is_signed else _Doubt.LOST)
        if fact.doubt in (_Doubt.NONE, _Doubt.WRAPPED):
            return fact._replace(doubt=_Doubt.WRAPPED)
        raise _overflow(fact.cause or node)

    def _selected(self, node: Node, names: Sequence[str]) -> _Fact:
        facts = [self._fact(name) for name in names if name]
        ranks = node.op_type.removeprefix("Bounded") in ("TopK", "Unique")
        self._require(node, facts, _Doubt.OPEN_END if ranks else _Doubt.CLAMPED)
        merged, bounds = _merged(facts), [fact.bounds for fact in facts]
        if node.op_type == "Clip":
            low, high = (
                self._fact(name).bounds
                if name
                else intervals.spanning(node.attributes.get(key, end))
                for name, key, end in zip((*names, "", "")[1:3], ("min", "max"), ANY, strict=True)
            )
            return merged._replace(
                bounds=intervals.minimum(intervals.maximum(bounds[0], low), high)
            )
        return merged._replace(bounds=intervals.RULES.get(node.op_type, hull)(*bounds))

    def _nested(self, node: Node) -> list[_Fact]:
        if node.op_type == "If":
            branches = [self._run(graph, ()) for graph in node.subgraphs]
            return [_merged(facts) for facts in zip(*branches, strict=False)]
        body, given = node.subgraphs[0], [self._fact(name) for name in node.inputs]
        if node.op_type == "Loop":
            limit = self._fact(node.inputs[0]).bounds.high if any(node.inputs[:1]) else math.inf
            trips = max(limit, 0) if limit < 2**31 - 1 else _LONGEST
            return self._iterated(
                body, [_Fact(Interval(0, trips))], [_Fact(UNIT), *given[2:]], [], trips
            )[1:]
        if node.op_type == "Scan":
            given, scanned = given[-len(body.inputs) :], node.attributes["num_scan_inputs"]
            trips = self._size(node.inputs[-1])
            return self._iterated(body, [], given[:-scanned], given[-scanned:], trips)
        return self._run(body, given)

    def _iterated(
        self, body: Graph, before: list[_Fact], state: list[_Fact], after: list[_Fact], trips: float
    ) -> list[_Fact]:
        """A body's outputs. An integer of its state may grow, but only by a bounded step."""
        names = body.inputs[len(before) :]
        types = [self._dtype(name) for name in names]
        state = [
            x if _is_wide(t) or x.doubt else _Fact(_held(t))
            for x, t in zip(state, types, strict=False)
        ]
        results = self._run(body, [*before, *state, *after])
        steps = [_growth(old, new) for old, new in zip(state, results, strict=False)]
        if any(step != ZERO for step in steps):
            for index, step in enumerate(steps):
                reach = intervals.add(
                    state[index].bounds, intervals.multiply(step, Interval(0, trips))
                )
                state[index] = _merged([state[index], results[index]])._replace(bounds=reach)
                if _is_wide(types[index]) and not (
                    state[index].doubt or reach.within(_held(types[index]))
                ):
                    raise _overflow(_producer(body, index))
            results = self._run(body, [*before, *state, *after])
            for index, step in enumerate(steps):
                if _is_wide(types[index]) and not _growth(state[index], results[index]).within(
                    step
                ):
                    raise _overflow(_producer(body, index))
        return [*map(_merged, zip(state, results, strict=False)), *results[len(state) :]]

    def _require(self, node: Node, facts: Sequence[_Fact], most: _Doubt) -> None:
        for fact in facts:
            if fact.doubt > most and any(name in self.findings for name in node.outputs):
                raise _overflow(fact.cause or node)

    def _fact(self, name: str) -> _Fact:
        if name not in self.facts:
            value = self._value(name)
            self.facts[name] = (
                _Fact(_held(self._dtype(name))) if value is None else _of_array(value)
            )
        return self.facts[name]

    def _value(self, name: str) -> Any:
        """The array, if it is known and worth reading."""
        found = self.findings.get(name)
        value = self.constants.get(name, found and found.value)
        value = value.value if isinstance(value, Weight) else value
        if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc":
            return None
        return value if is_small(value) or _is_wide(value.dtype) else None

    def _dtype(self, name: str) -> dtypes.DType | None:
        return self.findings[name].dtype if name in self.findings else None

    def _is_integer(self, name: str) -> bool:
        return name in self.findings and dtypes.is_integer(self.findings[name].dtype)

    def _is_computed(self, name: str) -> bool:
        return name in self.findings and not self.findings[name].known

    def _size(self, name: str) -> int:
        if name not in self.findings:
            return _LONGEST if name else 0
        return _count(self.findings[name].shape)

    def _length(self, node: Node, axis: Any) -> int:
        """Of the first input along an axis, which may be unknown."""
        found = self.findings.get(node.inputs[0])
        if found is None or axis is None:
            return self._size(node.inputs[0])
        return _count(found.shape[np.asarray(axis).item() :][:1])


def _overflow(node: Node | None) -> _AtRisk:
    subject = f"the integers of {node}" if node else "the state of a loop"
    return _AtRisk(f"{subject} may need 64 bits, but get 32")


def _producer(graph: Graph, output: int) -> Node | None:
    return next((node for node in graph.nodes if graph.outputs[output] in node.outputs), None)


def _merged(facts: Sequence[_Fact]) -> _Fact:
    worst = max(facts, key=lambda fact: fact.doubt, default=_Fact(ZERO))
    mixed = worst.doubt == _Doubt.WRAPPED and any(
        _Doubt.NONE < x.doubt < worst.doubt for x in facts
    )
    return _Fact(
        hull(*(x.bounds for x in facts)), _Doubt.LOST if mixed else worst.doubt, worst.cause
    )


def _growth(old: _Fact, new: _Fact) -> Interval:
    low, high = old.bounds
    return Interval(
        new.bounds.low - low if new.bounds.low < low else 0,
        new.bounds.high - high if new.bounds.high > high else 0,
    )


def _of_array(value: dtypes.NDArray) -> _Fact:
    core = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    numbers = np.asarray(core, np.float64)
    numbers = numbers[~np.isnan(numbers)]
    bounds = intervals.spanning(numbers.min(), numbers.max()) if numbers.size else ZERO
    # Any other constant that does not fit is refused when the program takes it.
    is_open = _is_wide(value.dtype) and not bounds.within(_held(value.dtype))
    return _Fact(bounds, _Doubt.OPEN_END if is_open else _Doubt.NONE)


def _held(dtype: dtypes.DType | None) -> Interval:
    """What the 32-bit program can hold of this type."""
    if dtype is None or not dtypes.is_integer(dtype):
        return UNIT if dtype == np.bool_ else ANY
    info = jnp.iinfo(f"{dtype.kind}4" if _is_wide(dtype) else dtype)
    return intervals.spanning(info.min, info.max)


def _is_wide(dtype: dtypes.DType | None) -> bool:
    return dtype is not None and dtype in (np.int64, np.uint64)


def _count(shape: Sequence[Any]) -> int:
    """The number of elements. Symbolic sizes count as one long axis together."""
    sizes = [size for size in shape if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else max(math.prod(sizes), _LONGEST)
