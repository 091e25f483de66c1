"""Putting a node on the way of each tensor that a caller wants to change.

The node runs on the host between two programs, within whatever transformation the caller has
begun. So its function may close over traced values, and another function costs no compile.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering import INTERNAL, Context, lowering
from onnx2jax.lowering.registry import make_node
from onnx2jax.lowering.values import is_host_only

#: The hidden input that holds the functions, by their tensors' names.
PATCHES = "<patches>"

Patches: TypeAlias = Mapping[str, Callable[[jax.Array], Any]]


def with_patches(module: Module, names: Collection[str]) -> Module:
    """It comes before the passes, so that none of them fuses such a tensor away."""
    graph = module.graph
    if not names or PATCHES in graph.inputs:
        return module
    # A node's result keeps its name, which may be an output's. An input or a constant cannot.
    computed = {name: f"{name}#unpatched" for name in names if name in graph.producers}
    given = {name: f"{name}#patched" for name in sorted(names) if name not in computed}

    def nodes() -> Iterator[Node]:
        yield from (_node(name, name, patched) for name, patched in given.items())
        for node in _reading(graph, given).nodes:
            outputs = tuple(computed.get(name, name) for name in node.outputs)
            yield replace(node, outputs=outputs, name=node.label)
            yield from (_node(x, computed[x], x) for x in node.outputs if x in computed)

    types = {new: module.type_of(name) for name, new in (computed | given).items()}
    outputs = tuple(given.get(name, name) for name in graph.outputs)
    graph = replace(graph, inputs=(*graph.inputs, PATCHES), nodes=tuple(nodes()), outputs=outputs)
    return replace(module, graph=graph, types={**module.types, **types})


def as_input(patches: Patches) -> dict[str, Any]:
    """The hidden input. A direct call turns 64-bit types on, but not for the caller's code."""

    def call(function: Callable[[jax.Array], Any], x64: bool, x: jax.Array) -> Any:
        with jax.enable_x64(x64 or x.dtype.itemsize > 4):
            return function(x)

    x64 = dtypes.x64_enabled()
    return (
        {PATCHES: {name: partial(call, f, x64) for name, f in patches.items()}} if patches else {}
    )


def _reading(graph: Graph, renamed: Mapping[str, str]) -> Graph:
    def new(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in names)

    inner = (node.with_subgraphs(partial(_reading, renamed=renamed)) for node in graph.nodes)
    nodes = tuple(replace(node, inputs=new(node.inputs)) for node in inner)
    return replace(graph, nodes=nodes, outputs=new(graph.outputs))


def _node(tensor: str, source: str, result: str) -> Node:
    node = make_node("onnx2jax.Patch", (source, PATCHES), (result,), {"tensor": tensor})
    return replace(node, name=tensor)


def _breadth(dtype: Any) -> int:
    """A cast to a lower kind of number would drop a part of each value."""
    return 2 if jnp.issubdtype(dtype, jnp.complexfloating) else int(dtypes.is_float(dtype))


@lowering("Patch", domain=INTERNAL, raw=("value", "functions"), calls_back=True)
def patch(ctx: Context, value: Any, functions: Patches, *, tensor: str) -> jax.Array:
    if value is None or isinstance(value, list) or is_host_only(value):
        raise InputError(f"{tensor!r} cannot be patched, because it is no tensor of numbers.")
    x: jax.Array = ctx.array(value)
    given = f"{x.dtype}{list(x.shape)}"
    try:
        y = functions[tensor](x)
    except Exception as error:
        raise OperatorError(f"the patch for {tensor!r} fails on {given}: {error!r}") from error
    is_array = isinstance(y, jax.Array | np.ndarray | np.generic)
    if not is_array or y.shape != x.shape or _breadth(y.dtype) > _breadth(x.dtype):
        found = f"{y.dtype}{list(y.shape)}" if is_array else type(y).__name__
        raise InputError(
            f"the patch for {tensor!r} must give an array like the one that it gets, "
            f"{given}, but it gave {found}."
        )
    result = jnp.array(y, x.dtype, copy=isinstance(y, np.ndarray))
    may_wrap = dtypes.is_integer(x.dtype) and y.dtype != x.dtype
    if may_wrap and not isinstance(result, jax.core.Tracer) and not np.array_equal(result, y):
        raise InputError(f"the patch for {tensor!r} gave values that {x.dtype} cannot hold.")
    return result
