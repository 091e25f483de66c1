"""Making a pass out of a pattern, a check and a replacement."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import TypeAlias

import numpy as np

from onnx2jax.ir import Constant, Declined, Graph, Module, Node
from onnx2jax.lowering.registry import make_node
from onnx2jax.passes.patterns.expressions import ANY, Either, Expression, NodeOutput, Operand, Where
from onnx2jax.passes.patterns.matching import Match, Refusal, matches

#: A pattern and its replacement. A function may check the match before it gives the replacement.
Rule: TypeAlias = tuple[Expression, Expression | Callable[[Match], Expression]]


def rewrite(define: Callable[..., Rule]) -> "Rewrite":
    """Turn a function into a pass. It is called once, with a variable for each parameter."""
    return Rewrite(define)


def rewrites_in(file: ModuleType) -> list["Rewrite"]:
    """In the order of their definitions."""
    return [value for value in vars(file).values() if isinstance(value, Rewrite)]


@dataclass(frozen=True)
class Rewrite:
    define: Callable[..., Rule]
    #: Whether it applies even if other nodes read a value within the pattern, which then stays.
    shares: bool = False

    def sharing(self) -> "Rewrite":
        return replace(self, shares=True)

    def __call__(self, module: Module) -> Module:
        if not _may_match(self._rule[0], module.graph.operators):
            return module
        constants: dict[str, Constant] = {}
        declined: list[Declined] = []
        last = set(_last_operators(self._rule[0]))

        def rewritten(graph: Graph) -> Iterator[Node]:
            changes: dict[Node, list[Node]] = {}
            inner: set[Node] = set()
            for node in reversed(graph.nodes):  # the end of the longest match comes first
                if node.operator in last and node not in inner:
                    try:
                        if found := self._applied(node, Match(graph, module)):
                            changes[node] = found.nodes
                            constants.update(found.constants)
                            inner.update(() if self.shares else found.match.nodes)
                    except Refusal as refusal:
                        declined.append(Declined(self.define.__name__, node.label, str(refusal)))
            return (new for node in graph.nodes for new in changes.get(node, (node,)))

        module = module.rewritten(rewritten, constants)
        return replace(module, declined=(*module.declined, *declined[::-1])) if declined else module

    @cached_property
    def _rule(self) -> Rule:
        return self.define(*(Expression() for _ in inspect.signature(self.define).parameters))

    def _applied(self, node: Node, empty: Match) -> "_Builder | None":
        """The first match that passes the checks. If none does, the first one's refusal."""
        (pattern, replacement), refusals = self._rule, []
        for match in matches(pattern, node.outputs[0], empty):
            try:
                self._check_readers(match)
                _check_ranks(match)
                new = replacement(match) if callable(replacement) else replacement
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            builder = _Builder(match, self.define.__name__)
            builder.add(
                new if isinstance(new, NodeOutput) else NodeOutput("Identity", (new,)),
                node.outputs[0],
            )
            return builder
        if refusals:
            raise refusals[0]
        return None

    def _check_readers(self, match: Match) -> None:
        *inner, last = dict.fromkeys(match.nodes)
        for name in last.outputs[1:]:
            match.require(not name, f"the node also gives {name!r}")
        for name in () if self.shares else (name for node in inner for name in node.outputs):
            within = sum(name in node.value_reads for node in (*inner, last))
            match.require(match.graph.readers[name] == within, f"{name!r} is also needed elsewhere")


@dataclass
class _Builder:
    """Makes a replacement's nodes and constants."""

    match: Match
    rewrite: str
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)

    def add(self, new: NodeOutput, output: str = "") -> str:
        inputs = list(map(self._name, new.operands))
        while inputs and not inputs[-1]:
            inputs.pop()
        output, replacing = output or self._fresh(), self.match.nodes
        self.nodes.append(
            make_node(new.operator, inputs, [output], new.attributes, replacing=replacing)
        )
        return output

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, NodeOutput) and operand not in self.match.names:
            return self.add(operand)
        if isinstance(operand, Expression):
            return self.match[operand].name
        if isinstance(operand, int | float):
            dtype = self.match.value(self.match.nodes[-1].outputs[0]).type.dtype
            self.match.require(dtype is not None, "the dtype of its result is unknown")
            operand = np.array(operand, dtype)
        self.constants[name := self._fresh()] = operand
        return name

    def _fresh(self) -> str:
        count = len(self.nodes) + len(self.constants)
        return f"{self.match.nodes[-1].outputs[0]}#{self.rewrite}{count}"


def _check_ranks(match: Match) -> None:
    """A number is gone from the replacement, so its axes of size 1 must not add to the result's."""
    variables = (part for part in match.names if type(part) is Expression and part is not ANY)
    rank = max((match[part].type.rank or 0 for part in variables), default=0)
    for name in match.numbers:
        match.require((match.value(name).type.rank or 0) <= rank, f"{name!r} may add axes")


def _may_match(pattern: Operand, operators: frozenset[str]) -> bool:
    match pattern:
        case NodeOutput(operator, operands):
            return operator in operators and all(_may_match(x, operators) for x in operands)
        case Where(inner):
            return _may_match(inner, operators)
        case Either(first, second):
            return _may_match(first, operators) or _may_match(second, operators)
    return True


def _last_operators(pattern: Expression) -> Iterator[str]:
    match pattern:
        case NodeOutput(operator):
            yield operator
        case Where(inner):
            yield from _last_operators(inner)
        case Either(first, second):
            yield from (*_last_operators(first), *_last_operators(second))
