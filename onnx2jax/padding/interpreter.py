"""Interpreting a graph on padded values, from its inputs' symbols to its outputs' formulas."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from onnx2jax import dtypes
from onnx2jax.errors import OperatorError
from onnx2jax.ir import RNG_KEY, Graph, Node
from onnx2jax.ir.views import View
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.faults import Faults, unless_reached
from onnx2jax.lowering.interpreter import interpret
from onnx2jax.padding.call import Call
from onnx2jax.padding.counting import ComputedSizes
from onnx2jax.padding.values import Padded, SizeTensor, is_varying, same_shape, varying_sizes
from onnx2jax.sizes.env import ShapeEnv
from onnx2jax.sizes.expressions import Dim, NoRule, Size, is_data_dependent, smaller
from onnx2jax.sizes.formulas import Formulas
from onnx2jax.sizes.proving import ProvingEnv
from onnx2jax.sizes.sampled import SampledEnv
from onnx2jax.support import compat

#: A padded program's extra input, with its true sizes; and its extra output, which is false if the
#: exact program must answer this call after all.
SIZES, GUARDS_PASSED = "<sizes>", "<guards passed>"
_MISMATCH = "sizes that depend on values do not fit together"


@dataclass(frozen=True)
class Clipped:
    """A size that follows a symbol until it has filled its capacity."""

    symbol: int


#: A symbol, or None for a size that is fixed. Or symbols whose sum it is, with all of its capacity.
Varies: TypeAlias = int | tuple[int, ...] | Clipped | None


@dataclass(frozen=True)
class PaddedInputs:
    """What varies between the calls of one program."""

    #: The largest value of each symbol.
    capacities: tuple[int, ...]
    #: For an input's name, what each axis is.
    axes: Mapping[str, tuple[Varies, ...]]
    #: The same for the items of the small inputs that decide shapes.
    items: Mapping[str, tuple[Varies, ...]]
    #: The symbols that keep their hints in every call.
    held: frozenset[int] = frozenset()
    #: The values that hold finite padding already, and that are too large to go over again.
    buffers: Mapping[str, View] = field(default_factory=dict)
    #: Whether a size that is huge in rare calls gets the capacity of the usual ones. For example,
    #: scaling an image's short side to 256 makes the long one huge if the image is one pixel high.
    trimmed: bool = False


class Padder:
    """One trace for a bucket. Choices go as they do when the symbols have the values of `hints`."""

    def __init__(self, bucket: PaddedInputs, hints: tuple[int, ...]) -> None:
        self._bucket, self._hints = bucket, hints
        self.formulas: Formulas | None = None

    def interpret(
        self,
        graph: Graph,
        values: dict[str, Any],
        ctx: Context,
        check: Callable[[Mapping[str, Any]], None] = lambda values: None,
    ) -> list[Any]:
        """`graph` takes `SIZES` and `GUARDS_PASSED`, and has the latter as its last output.

        `check` sees all values with their true shapes, and may hold the program to more guards.
        """
        env = SampledEnv(values[SIZES], self._bucket.buffers, trimmed=self._bucket.trimmed)
        symbols: list[Dim] = [*map(env.symbol, self._hints, self._bucket.capacities)]
        symbols = [self._hints[x.place] if x.place in self._bucket.held else x for x in symbols]
        for name, axes in self._bucket.axes.items():
            shape = _with_symbols(values[name].shape, axes, symbols, env)
            if name == RNG_KEY:  # the runtime does not know that its shape is fixed
                same_shape(shape, (2, 2))
                values[name] = values[name][:2, :2]
            else:
                values[name] = Padded(values[name], shape)
        for name, items in self._bucket.items.items():
            x = values[name]
            values[name] = SizeTensor.of(
                _with_symbols(x.ravel().tolist(), items, symbols, env), *_type(x)
            )
        run_nodes(graph, values, ctx := replace(ctx, faults=Faults()), env)
        if fault := ctx.faults.first:  # the exact program names it
            env.check(fault[0] == 0)
        check(values)
        shapes, sized = {}, {}
        for name in graph.outputs[:-1]:
            y = values[name]
            if any(map(is_data_dependent, varying_sizes(y))) or (
                isinstance(y, list) and is_varying(y)
            ):
                reason = "gives a result whose size only a run can tell"
                raise _no_rule(graph.producers.get(name), reason, y)
            if isinstance(y, Padded):
                shapes[name], values[name] = tuple(map(env.place, y.shape)), y.data
            elif isinstance(y, SizeTensor):
                places = np.reshape([*map(env.place, y.items.flat)], y.shape)
                sized[name], values[name] = (places, y.dtype), None
        checks = [check for _, check in env.checks]
        values[GUARDS_PASSED] = reduce(lax.bitwise_and, checks) if checks else np.array(True)
        constants = [None if isinstance(x, Size) else x for x in env.places]
        equations, capacity = env.host_equations(), values[SIZES].size
        self.formulas = Formulas(
            constants, equations, env.tables, env.used, capacity, shapes, sized, env.costs
        )
        return [values[name] for name in graph.outputs]


def interpret_with_bounds(
    graph: Graph, values: dict[str, Any], ctx: Context, readers: Mapping[str, Node] | None = None
) -> list[Any]:
    """For inputs of fixed shapes. A size within that depends on values is padded to its capacity.

    Where that is a user's bound, an output keeps its padding, as zeros. But not one that a later
    stage reads: `readers` has a node for each of those.
    """
    env = ProvingEnv()
    run_nodes(graph, values, replace(ctx, run_graph=_subgraph_with_bounds), env)
    for name in graph.outputs:
        y, reader = values[name], (readers or {}).get(name)
        unbounded = _counts_in(y) - env.bounded
        if isinstance(y, SizeTensor):
            values[name] = y.array
        elif unbounded:
            counters = (
                x for x in graph.nodes if unbounded & _counts_in([*map(values.get, x.outputs)])
            )
            raise _no_rule(next(counters, None), f"gives {name!r} a shape that depends on values")
        elif is_varying(y) and reader:
            raise _no_rule(reader, "cannot take a padded tensor")
        elif isinstance(y, Padded):
            values[name] = y.masked(0).data
        elif is_varying(y):
            raise _no_rule(graph.producers.get(name), "gives a sequence of padded tensors")
    outputs = [values[name] for name in graph.outputs]
    if not env.checks:
        return outputs
    if ctx.export:  # which cannot hold a callback
        raise NeedsHost("has sizes that must be checked as it runs")
    nodes = " or ".join(dict.fromkeys(str(node) for node, _ in env.checks))
    error = OperatorError(f"{nodes} cannot run: {_MISMATCH}.", node=env.checks[0][0])
    failed = ~reduce(lax.bitwise_and, [check for _, check in env.checks])
    outputs = unless_reached(failed, error, ctx.array(outputs))
    values.update(zip(graph.outputs, outputs, strict=True))
    return outputs


def _counts_in(value: Any) -> frozenset[int]:
    return frozenset[int]().union(*(size.roots for size in varying_sizes(value)))


def _subgraph_with_bounds(graph: Graph, values: dict[str, Any], ctx: Context) -> list[Any]:
    try:
        return interpret_with_bounds(graph, values, ctx)
    except NoRule as obstacle:  # the rule of the enclosing node may know better
        raise NeedsHost(obstacle.reason) from obstacle


def run_nodes(graph: Graph, values: dict[str, Any], ctx: Context, env: ShapeEnv) -> None:
    """`values` holds the graph's inputs and captures, and gains every result."""
    counts = ComputedSizes(graph, values, ctx, env)

    def padded(node: Node, values: Any, ctx: Context) -> dict[str, Any]:
        env.node = node
        try:
            results = Call(node, ChainMap(counts.for_node(node), values), ctx, env).results()
            # Bounds serve vmap and exports. A callback would fail a whole batch, and not export.
            while env.checks and ctx.options.bounds and not env.can_fall_back:
                replace(ctx, node=node).error_if(~env.checks.pop(0)[1], _MISMATCH)
            inputs, outputs = [*map(values.get, node.inputs)], [*results.values()]
            if ctx.needs_64_bits and _is_rule_in_program(inputs, outputs):
                ctx.check_width(node, inputs, outputs)
            if ctx.under_transform:  # a direct call has no derivatives
                exposed = results.keys() - env.buffers
                results |= {x: _finitely_padded(y) for x, y in results.items() if x in exposed}
        except NoRule as obstacle:
            obstacle.node = obstacle.node or node
            raise
        except (TypeError, compat.InconclusiveDimensionOperation) as error:
            if not ctx.export:
                raise
            reason = "cannot be padded beside a symbolic size, which `dims` can fix"
            raise _no_rule(node, reason) from error
        except NeedsHost as need:  # from a rule, outside the lowering
            need.nodes += [node] * (node not in need.nodes)
            raise
        return results

    interpret(graph, values, ctx, padded)
    for name, x in values.items():
        if isinstance(x, Padded) and name not in graph.captures:
            env.note_tensor(x.shape)


def _is_rule_in_program(inputs: list[Any], outputs: list[Any]) -> bool:
    """Sizes that the host computes are Python integers, which do not overflow."""
    is_traced = any(isinstance(y, Padded | jax.Array) for y in outputs)
    return (
        is_varying([*inputs, *outputs])
        if is_traced
        else any(map(is_data_dependent, varying_sizes(outputs)))
    )


def _finitely_padded(y: Any) -> Any:
    """The padding gets a cotangent of zero, which only a finite slope leaves at zero."""
    return y.masked(1) if isinstance(y, Padded) and dtypes.is_float(y.dtype) else y


def _with_symbols(
    numbers: Any, places: tuple[Varies, ...], symbols: list[Dim], env: SampledEnv
) -> Any:
    def size(most: int, at: Varies) -> Dim:
        if isinstance(at, Clipped):
            total = smaller(symbols[at.symbol], most)
        elif isinstance(at, tuple):
            total = sum(symbols[term] for term in at)
        else:
            return most if at is None else symbols[at]
        return env.with_capacity(total, most) if isinstance(total, Size) else total

    return tuple(size(*pair) for pair in zip(numbers, places, strict=True))


def _type(x: Any) -> tuple[Any, Any]:
    return x.shape, x.dtype


def _no_rule(node: Node | None, reason: str, value: Any = None) -> NoRule:
    obstacle = NoRule(reason, varying_sizes(value))
    obstacle.node = node
    return obstacle
