"""The shape and dtype of every value in a graph, found without running it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.dtypes import DType
from onnx2jax.ir.nodes import Graph
from onnx2jax.ir.options import Options
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.evaluate import evaluate
from onnx2jax.lowering.static import is_host_only, is_known, is_small
from onnx2jax.runtime.interpreter import interpret
from onnx2jax.runtime.planning import Planner
from onnx2jax.runtime.tracing import StandIns, abstract


class Finding(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    known: bool  # whether the value is settled while tracing
    value: Any = None  # if it is


def survey(
    graph: Graph, constants: Mapping[str, Any], inputs: Mapping[str, Any], options: Options
) -> dict[str, Finding]:
    """Findings for every tensor, except those whose shape depends on values that are not given."""
    findings: dict[str, Finding] = {}

    def note(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if hasattr(value, "shape"):
                known = is_known(value)
                found = Finding(tuple(value.shape), value.dtype, known, value if known else None)
                findings[name] = found

    def run_subgraph(subgraph: Graph, values: dict[str, Any], ctx: Context) -> list[Any]:
        outputs = interpret(subgraph, values, ctx)
        note(values)
        return outputs

    planner = Planner(graph, constants)
    deciders = {name for group in planner.pinnable_when_traced for name in group}
    deciders.update(
        name for node in graph.nodes if node.subgraphs for name in _sources(planner, node)
    )
    known = {name: x for name, x in inputs.items() if is_host_only(x)}
    known |= {
        name: np.asarray(x) for name, x in inputs.items() if name in deciders and _is_at_hand(x)
    }
    stages = planner.plan(frozenset(known))
    deciding = stages[0].deciding if stages else frozenset()
    ctx = Context(options, "cpu", StandIns().fetch, run_subgraph, deciding=deciding)

    def trace(traced: Mapping[str, Any]) -> None:
        values = {**{name: constants[name] for name in graph.captures}, **known, **traced}
        for node in graph.nodes:
            if all(name in values for name in node.reads):
                try:
                    values.update(evaluate(node, values, ctx))
                except NeedsHost:
                    continue
        note(values)

    with jax.core.eval_context(), jax.enable_x64(True), options.tracing(ctx.platform):
        jax.eval_shape(trace, abstract({n: x for n, x in inputs.items() if n not in known}))
    return findings


def _sources(planner: Planner, node: Any) -> set[str]:
    return {source for name in node.inputs if name for source in planner.sources[name]}


def _is_at_hand(value: Any) -> bool:
    concrete = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and is_small(np.broadcast_to(0, value.shape))
