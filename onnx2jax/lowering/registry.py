"""The table of lowerings, by domain, operator and opset range."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from onnx2jax.errors import InputError
from onnx2jax.ir.nodes import Node

Function = TypeVar("Function", bound=Callable[..., Any])

INTERNAL = "onnx2jax"  # the domain of nodes that only passes create


@dataclass(frozen=True, eq=False)
class Lowering:
    """One meaning of an operator, as a function of its inputs and, by keyword, its attributes.

    A first parameter named `ctx` receives the `Context`. Inputs arrive as JAX arrays, except as
    the fields below say. The collections hold parameter names.
    """

    function: Callable[..., Any]
    since: int = 1
    until: int | None = None
    #: Inputs whose values decide a shape. They arrive as NumPy arrays.
    static: Collection[str] = ()
    #: Inputs that arrive as they are: a JAX array, a NumPy array, a Weight or a ChannelsLast.
    raw: Collection[str] = ()
    #: Raw inputs of which only the shape and the dtype are read.
    shape_only: Collection[str] = ()
    #: Inputs that training must leave alone, such as running statistics.
    untrained: Collection[str] = ()
    #: The function also works on NumPy arrays, so known inputs give known outputs.
    folds: bool = False
    #: Inputs broadcast, and each output element depends on its own position only.
    elementwise: bool = False
    #: If a static input is computed at run time, run on the host and compile nothing for it.
    host: bool = False
    #: The first input is a PRNG key, which a pass supplies.
    random: bool = False
    builtin: bool = field(default=True, kw_only=True)

    @cached_property
    def takes_context(self) -> bool:
        return next(iter(inspect.signature(self.function).parameters), None) == "ctx"

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[self.takes_context :]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]

    def input_name(self, index: int) -> str:
        """The parameter that receives an input. A variadic one receives all from its place on."""
        return self._inputs[min(index, len(self._inputs) - 1)].name

    def inputs_in(self, role: Collection[str], node: Node) -> list[str]:
        """The names of the node's inputs that go to the parameters listed in `role`."""
        if not role:
            return []
        return [name for i, name in enumerate(node.inputs) if name and self.input_name(i) in role]

    def value_reads(self, node: Node) -> list[str]:
        """The names that the node reads for their values, and not just for their shapes."""
        if not self.shape_only:
            return list(node.reads)
        named = enumerate(node.inputs)
        return [name for i, name in named if name and self.input_name(i) not in self.shape_only]

    def complaint(self, node: Node) -> str | None:
        """Why the function cannot be called with this node's inputs and attributes, if so."""
        keywords = {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        if not takes_any and (unknown := node.attributes.keys() - keywords.keys()):
            return f"has the unknown attribute {min(unknown)!r}"
        for name, parameter in keywords.items():
            if parameter.default is parameter.empty and name not in node.attributes:
                return f"lacks the attribute {name!r}"
        named = [p for p in self._inputs[self.random :] if p.kind is not p.VAR_POSITIONAL]
        if len(named) + self.random == len(self._inputs) and len(node.inputs) > len(named):
            return f"has {len(node.inputs)} inputs, but at most {len(named)} are known"
        for index, parameter in enumerate(named):
            if parameter.default is parameter.empty and not any(node.inputs[index : index + 1]):
                return f"lacks the input {parameter.name!r}"
        return None


_TABLE: dict[tuple[str, str], list[Lowering]] = {}


def lowering(op_type: str, *, domain: str = "", **fields: Any) -> Callable[[Function], Function]:
    """Register a function for an operator. `fields` are those of `Lowering`."""

    def register(function: Function) -> Function:
        entry = Lowering(function, **fields)
        declared = {*entry.static, *entry.raw, *entry.shape_only, *entry.untrained}
        if unknown := declared - {parameter.name for parameter in entry._inputs}:
            raise InputError(
                f"the function for {op_type} has no positional parameter {min(unknown)!r}. "
                "Inputs are positional parameters; attributes come after a `*`."
            )
        entries = [entry, *_TABLE.get((domain, op_type), ())]
        # A user's lowering outranks ours, and among equals the latest wins.
        _TABLE[domain, op_type] = sorted(entries, key=lambda e: (e.builtin, -e.since))
        return function

    return register


def register_op(
    op_type: str,
    *,
    domain: str = "",
    since: int = 1,
    until: int | None = None,
    static: Collection[str] = (),
) -> Callable[[Function], Function]:
    """Decorate a JAX function as the implementation of an operator, before loading the model.

    The function takes the node's inputs positionally, as JAX arrays or None where omitted, and
    its attributes as keyword-only parameters. It returns an array, or a tuple of them.

    Args:
        op_type: The operator's name. A function for a built-in operator takes its place.
        domain: The operator's domain; the default is ONNX's own.
        since: The first opset of `domain` that the function serves.
        until: The last one. By default it serves all later opsets that have no other function.
        static: Names of inputs whose values decide a shape. They arrive as NumPy arrays.
    """
    if not isinstance(op_type, str):
        raise InputError('register_op needs the name of the operator: @register_op("MyOp").')
    return lowering(
        op_type,
        domain="" if domain == "ai.onnx" else domain,
        since=since,
        until=until,
        static=(static,) if isinstance(static, str) else tuple(static),
        builtin=False,
    )


def find(node: Node) -> Lowering | None:
    for entry in _TABLE.get((node.domain, node.op_type), ()):
        if entry.since <= node.opset and (entry.until is None or node.opset <= entry.until):
            return entry
    return None


def lookup(node: Node) -> Lowering:
    """The lowering of a node in a graph that has passed the support check."""
    entry = find(node)
    assert entry is not None, node
    return entry


def registered() -> Iterator[tuple[str, str, Lowering]]:
    """Every lowering, with its domain and operator."""
    for (domain, op_type), entries in sorted(_TABLE.items()):
        for entry in entries:
            yield domain, op_type, entry
