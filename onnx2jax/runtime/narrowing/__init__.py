"""Noticing when 32-bit arithmetic, which a caller's transformation imposes, may change results.

Each value gets bounds, and an integer whose bounds pass 32 bits is in doubt. That alone is no cause
to warn: a later Clip or mask may settle it, and a valid index fits whatever its bounds say. The
warning comes when any other node reads a value in doubt, or the model returns it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir import Graph, Node
from onnx2jax.runtime.narrowing import intervals, kinds
from onnx2jax.runtime.narrowing.facts import (
    LONGEST,
    AtRisk,
    Doubt,
    Fact,
    Facts,
    count,
    held,
    is_wide,
    merge,
    of_array,
    overflow,
)
from onnx2jax.runtime.narrowing.intervals import ANY, UNIT, ZERO, Interval, hull
from onnx2jax.runtime.shapes import Finding

# A graph cannot tell the sum of a mask from a sum of any integers, but an input's name can.
_BY_NAME = {
    "mask": UNIT,
    "position|pos|index|indices|idx|length|len|seqlen|shape": Interval(-LONGEST, LONGEST),
    "id|token|label|offset|step|size": Interval(LONGEST - 2**31, 2**31 - 1 - LONGEST),
}
_WORD = "(?<![a-z])({})s?(?![a-z])"


def narrowing_risk(
    graph: Graph, constants: Mapping[str, Any], findings: Mapping[str, Finding]
) -> str | None:
    """A warning about the first node at risk, if there is one."""
    try:
        _Analysis(constants, findings).check(graph)
    except AtRisk as risk:
        return (
            f"{risk} under a JAX transformation while x64 is off. For exact results, run the "
            "transformation inside `with jax.enable_x64(True):`."
        )
    return None


class _Analysis(Facts):
    def check(self, graph: Graph) -> None:
        for node in graph.walk():
            self._check_floats(node)
        indices = self._index_bounds(graph)
        inputs = [self._input(name, indices.get(name, ANY)) for name in graph.inputs]
        for fact in self._run(graph, inputs):
            if fact.doubt > Doubt.OPEN_END:
                raise overflow(fact.cause)

    def _check_floats(self, node: Node) -> None:
        if node.op_type in kinds.SHAPE_READERS or not any(map(self.is_computed, node.outputs)):
            return
        takes_root = node.op_type == "Pow" and not self.is_integer(node.inputs[1])
        needs_floats = takes_root or node.op_type in kinds.THROUGH_FLOATS
        if needs_floats and self.is_integer(node.outputs[0]):
            raise AtRisk(f"{node} computes in float64, but in float32")
        rounds = node.op_type in ("Cast", "CastLike") and self.dtype(node.outputs[0]) == np.float32
        for name in node.outputs if rounds else (*node.outputs, *node.inputs):
            if (dtype := self.dtype(name)) is not None and dtype in (np.float64, np.complex128):
                narrow = "float32" if dtype == np.float64 else "complex64"
                raise AtRisk(f"{node} computes in {dtype}, but in {narrow}")

    def _index_bounds(self, graph: Graph) -> dict[str, Interval]:
        """A value that indexes a table is smaller than the table, or the call is invalid anyway."""
        bounds: dict[str, Interval] = {}
        for node in reversed(graph.nodes):
            if node.operator == "Gather" and (table := self.findings.get(node.inputs[0])):
                size = count(table.shape[node.attributes.get("axis", 0) :][:1])
                bounds[node.inputs[1]] = Interval(-size, size)
            elif node.operator in kinds.RESHAPES and node.outputs[0] in bounds:
                bounds[node.inputs[0]] = bounds[node.outputs[0]]
        return bounds

    def _input(self, name: str, as_index: Interval) -> Fact:
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        by_word = (x for key, x in _BY_NAME.items() if re.search(_WORD.format(key), words))
        by_name = next((x for x in by_word if self.is_integer(name) or x == UNIT), ANY)
        lows, highs = zip(by_name, as_index, held(self.dtype(name)), strict=True)
        return Fact(Interval(max(lows), min(highs)))

    def _run(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        given = zip(graph.inputs, inputs, strict=False)
        self.facts.update((name, fact) for name, fact in given if self.value(name) is None)
        for node in graph.nodes:
            if any(name and self.value(name) is None for name in node.outputs):
                facts = self._nested(node) if node.subgraphs else self._results(node)
                for name, fact in zip(node.outputs, facts, strict=False):
                    self.facts[name] = self._settled(fact, name, node)
        return [self.fact(name) for name in graph.outputs]

    def _settled(self, fact: Fact, name: str, node: Node) -> Fact:
        """The fact, given the dtype. A rule's doubt only holds if the bounds do not fit."""
        dtype = self.dtype(name)
        if dtype is None:  # a sequence, or a branch that these shapes never take
            return fact if fact.cause or fact.doubt == Doubt.OPEN_END else Fact(fact.bounds)
        fits = fact.bounds.within(held(dtype))
        if not is_wide(dtype) or fact.doubt == Doubt.NONE:
            return Fact(fact.bounds if fits else held(dtype))
        if fits and (fact.doubt < Doubt.LOST or fact.cause is None):
            return Fact(fact.bounds)
        return fact if fact.doubt == Doubt.OPEN_END else fact._replace(cause=fact.cause or node)

    def _results(self, node: Node) -> list[Fact]:
        op = node.operator if node.domain == "ai.onnx.ml" else node.op_type
        size = max(map(self.size, node.inputs), default=0)
        counts = [Fact(Interval(0, size))] * len(node.outputs)  # or positions
        if op in kinds.SHAPE_READERS:
            return counts
        if op in kinds.LOOKUPS:
            return [Fact(ANY)] * len(node.outputs)
        if op in ("Cast", "CastLike"):
            return [self._cast(node)]
        if op in kinds.MOVES and node.attributes.get("reduction", "none") in ("none", "max", "min"):
            moved = [self.fact(name) for name in node.inputs[kinds.MOVES[op]] if name]
            if node.attributes.get("reduction") in ("max", "min"):
                self.require(node, moved, Doubt.CLAMPED)
            if op in ("OneHot", "Trilu"):  # any index is valid for these
                self.require(node, [*map(self.fact, node.inputs[:2])], Doubt.CLAMPED)
            if op in kinds.PADS_WITH_ZERO:
                moved.append(Fact(intervals.spanning(node.attributes.get("value", 0))))
            return [merge(moved)] * (len(node.outputs) if op == "Split" else 1) + counts
        if op in kinds.SELECTIONS:
            return [self._selected(node, node.inputs[kinds.SELECTIONS[op]]), *counts]
        operands = [self.fact(name) for name in node.inputs if name]
        if op in kinds.COMPARISONS:
            # Two values that are both cut short may seem equal.
            alone = sum(fact.doubt == Doubt.CLAMPED for fact in operands) < 2
            inside = all(x.doubt or x.bounds.magnitude < 2**31 - 1 for x in operands)
            has_end = any(fact.doubt == Doubt.OPEN_END for fact in operands)
            safe = alone and inside and not has_end
            self.require(node, operands, Doubt.CLAMPED if safe else Doubt.OPEN_END)
            return [Fact(UNIT)]
        if op in ("Range", "BoundedRange"):
            self.require(node, operands, Doubt.NONE)
            return [merge(operands[:2]), Fact(Interval(0, LONGEST))]
        if op in kinds.POSITIONS:
            self.require(node, operands, Doubt.OPEN_END)
            values = [operands[0]] if op == "MaxPool" else []
            axis = self.length(node, node.attributes.get("axis", 0)) if op[:3] == "Arg" else size
            return [*values, Fact(Interval(-1, axis)), *counts]
        return self._computed(node, operands)

    def _computed(self, node: Node, operands: Sequence[Fact]) -> list[Fact]:
        shifts_left = node.op_type == "BitShift" and node.attributes["direction"] == "LEFT"
        modular = node.op_type in kinds.MODULAR or shifts_left
        if shifts_left or not modular:
            self.require(node, operands[shifts_left:], Doubt.NONE)
        bounds = self._bounds(node, [fact.bounds for fact in operands])
        if bounds is None:
            # Labels and the like are as narrow as the tables that they come from.
            same = node.domain != "ai.onnx.ml" and is_wide(self.dtype(node.input(0)))
            return [Fact(ANY, Doubt.LOST if same else Doubt.NONE)] * len(node.outputs)
        doubted = [fact for fact in operands if fact.doubt]
        cause = next((fact.cause for fact in doubted if fact.cause), node if doubted else None)
        wraps = modular and all(fact.doubt == Doubt.WRAPPED for fact in doubted)
        return [Fact(bounds, Doubt.WRAPPED if wraps else Doubt.LOST, cause)]

    def _bounds(self, node: Node, operands: Sequence[Interval]) -> Interval | None:
        if node.domain:
            return None
        x, is_integer = hull(*operands[:1]), self.is_integer(node.outputs[0])
        terms = self.size(node.inputs[0]) // max(self.size(node.outputs[0]), 1) if operands else 0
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
                    raise overflow(node)
                return x
            case "CumSum":
                return intervals.total(x, self.length(node, self.value(node.inputs[1])))
            case "ReduceProd" | "CumProd" if x.magnitude <= 1:
                return hull(x, UNIT)
            case "MatMul":
                return intervals.total(intervals.multiply(*operands), self.length(node, -1))
            case "ScatterElements" | "ScatterND" if node.attributes["reduction"] == "add":
                return intervals.add(x, intervals.total(operands[2], self.size(node.inputs[2])))
            case "ConstantOfShape":
                return of_array(np.asarray(node.attributes.get("value", 0))).bounds
            case "Mod" if is_integer:
                low, high = intervals.RULES["Mod"](*operands)
                return Interval(min(low + 1, 0), max(high - 1, 0))
        rule = intervals.RULES.get(node.op_type)
        return rule(*operands) if rule else None

    def _cast(self, node: Node) -> Fact:
        fact, source = self.fact(node.inputs[0]), self.dtype(node.inputs[0])
        target = self.dtype(node.outputs[0])
        if source is None or target is None or source == target:
            return fact
        if target == np.bool_:
            self.require(node, [fact], Doubt.CLAMPED)
            return Fact(UNIT)
        if not dtypes.is_integer(target):
            self.require(node, [fact], Doubt.NONE)
            # Rounding may make a value larger.
            growth = 1 + float(jnp.finfo(target).eps) if dtypes.is_float(target) else 1
            return Fact(intervals.multiply(fact.bounds, Interval(1, growth)))
        if dtypes.is_float(source):
            is_signed = target == np.int64
            return Fact(intervals.whole(fact.bounds), Doubt.CLAMPED if is_signed else Doubt.LOST)
        if fact.doubt in (Doubt.NONE, Doubt.WRAPPED):
            return fact._replace(doubt=Doubt.WRAPPED)
        raise overflow(fact.cause or node)

    def _selected(self, node: Node, names: Sequence[str]) -> Fact:
        facts = [self.fact(name) for name in names if name]
        ranks = node.op_type.removeprefix("Bounded") in ("TopK", "Unique")
        self.require(node, facts, Doubt.OPEN_END if ranks else Doubt.CLAMPED)
        merged, bounds = merge(facts), [fact.bounds for fact in facts]
        if node.op_type == "Clip":

            def end(index: int, key: str, default: float) -> Interval:
                given = intervals.spanning(node.attributes.get(key, default))
                return self.fact(name).bounds if (name := node.input(index)) else given

            raised = intervals.maximum(bounds[0], end(1, "min", ANY.low))
            return merged._replace(bounds=intervals.minimum(raised, end(2, "max", ANY.high)))
        return merged._replace(bounds=intervals.RULES.get(node.op_type, hull)(*bounds))

    def _nested(self, node: Node) -> list[Fact]:
        if node.op_type == "If":
            branches = [self._run(graph, ()) for graph in node.subgraphs]
            return [merge(facts) for facts in zip(*branches, strict=False)]
        body, given = node.subgraphs[0], [self.fact(name) for name in node.inputs]
        if node.op_type == "Loop":
            limit = self.fact(node.inputs[0]).bounds.high if node.input(0) else math.inf
            trips = max(limit, 0) if limit < 2**31 - 1 else LONGEST
            counter, state = [Fact(Interval(0, trips))], [Fact(UNIT), *given[2:]]
            return self._iterated(body, counter, state, [], trips)[1:]
        if node.op_type == "Scan":
            given, scanned = given[-len(body.inputs) :], node.attributes["num_scan_inputs"]
            trips = self.size(node.inputs[-1])
            return self._iterated(body, [], given[:-scanned], given[-scanned:], trips)
        return self._run(body, given)

    def _iterated(
        self, body: Graph, before: list[Fact], state: list[Fact], after: list[Fact], trips: float
    ) -> list[Fact]:
        """A body's outputs. An integer of its state may grow, but only by a bounded step."""
        types = [self.dtype(name) for name in body.inputs[len(before) :]]
        typed = zip(state, types, strict=False)
        state = [x if is_wide(t) or x.doubt else Fact(held(t)) for x, t in typed]
        results = self._run(body, [*before, *state, *after])
        steps = [_growth(old, new) for old, new in zip(state, results, strict=False)]
        if any(step != ZERO for step in steps):
            for index, step in enumerate(steps):
                reach = intervals.add(state[index].bounds, intervals.total(step, trips))
                state[index] = merge([state[index], results[index]])._replace(bounds=reach)
                is_held = state[index].doubt or reach.within(held(types[index]))
                if is_wide(types[index]) and not is_held:
                    raise overflow(body.producers.get(body.outputs[index]))
            results = self._run(body, [*before, *state, *after])
            for index, step in enumerate(steps):
                if is_wide(types[index]) and not _growth(state[index], results[index]).within(step):
                    raise overflow(body.producers.get(body.outputs[index]))
        return [*map(merge, zip(state, results, strict=False)), *results[len(state) :]]


def _growth(old: Fact, new: Fact) -> Interval:
    low, high = old.bounds
    down = new.bounds.low - low if new.bounds.low < low else 0
    return Interval(down, new.bounds.high - high if new.bounds.high > high else 0)
