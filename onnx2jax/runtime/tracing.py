"""One stage of a graph, specialised to input shapes, as a pure function of its weights."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import set_current_trace, take_current_trace
from jax.sharding import Sharding

from onnx2jax import dtypes
from onnx2jax.ir import Graph
from onnx2jax.lowering import Context, Weight
from onnx2jax.lowering.budget import FoldBudget
from onnx2jax.lowering.values import is_host_only, is_known, is_small
from onnx2jax.ops.layouts import as_result
from onnx2jax.padding import Formulas
from onnx2jax.runtime.interpreter import interpret
from onnx2jax.runtime.planning import Stage
from onnx2jax.runtime.sharding import is_on_mesh, partitioned_by_xla
from onnx2jax.runtime.thinning import thinned
from onnx2jax.runtime.weight_cache import WeightSource


@dataclass(frozen=True)
class Trace:
    #: Maps (the arrays of `weights`, *the traced inputs) to the outputs that `computed` names.
    function: Callable[..., Any]
    weights: tuple[Weight, ...]
    computed: tuple[str, ...]
    #: The outputs that tracing alone has settled.
    known: Mapping[str, Any]
    #: It depends on the nodes' labels, which profiles show and JAX's persistent cache ignores.
    name: str
    #: For a padded program, its true sizes and the calls that it serves.
    formulas: Formulas | None = None


def trace_stage(
    stage: Stage,
    known: Mapping[str, Any],
    traced: Mapping[str, Any],
    base: Context,
    interpreter: Callable[[Graph, dict[str, Any], Context], list[Any]] = interpret,
) -> Trace:
    """`known` holds the constants and the inputs to specialise on; `traced`, the other inputs."""
    names = tuple(traced)
    settled: dict[str, Any] = {}

    def outputs(fetch: Callable[[Weight], jax.Array], inputs: Sequence[Any]) -> list[Any]:
        ctx = replace(
            base, fetch=fetch, run_graph=interpret, folded=FoldBudget(), arguments=inputs, traced={}
        )
        values = {**known, **dict(zip(names, inputs, strict=True))}
        with ctx.options.tracing(ctx.platform):
            results = zip(stage.graph.outputs, interpreter(stage.graph, values, ctx), strict=True)
            settled.update((name, value) for name, value in results if _stays_known(value))
            computed = (name for name in stage.graph.outputs if name not in settled)
            return [as_result(ctx, values[name]) for name in computed]

    weights, shapes, replay = _record(outputs, abstract(list(traced.values())))

    def interpreted(arrays: Sequence[jax.Array], inputs: Sequence[Any]) -> list[Any]:
        return outputs(dict(zip(weights, arrays, strict=True)).__getitem__, inputs)

    def onnx_model(arrays: Sequence[jax.Array], *inputs: Any) -> Any:
        if is_on_mesh([arrays, inputs]):  # JAX's types then say more than the record's do
            return partitioned_by_xla(interpreted, shapes, arrays, inputs)
        return replay(arrays, inputs)

    computed = tuple(name for name in stage.graph.outputs if name not in settled)
    labels = repr([node.label for node in stage.graph.walk()]).encode()
    return Trace(onnx_model, weights, computed, settled, f"onnx_model_{zlib.crc32(labels):x}")


def _record(
    function: Callable[..., Any], inputs: list[Any]
) -> tuple[tuple[Weight, ...], Any, Callable[..., Any]]:
    """Trace `function(fetch, inputs)` once: the weights that it takes, its shapes and its replay.

    Which weights a program takes shows only while it is traced. So each is a value of an enclosing
    trace, which JAX then lists among the constants of the inner one.
    """
    records = []

    def enclosing() -> None:
        fetched: dict[Weight, jax.Array] = {}
        with take_current_trace() as outer:
            pass

        def fetch(weight: Weight) -> jax.Array:
            if weight not in fetched:
                with set_current_trace(outer):
                    fetched[weight] = lax.optimization_barrier(_zeros(weight))
            return fetched[weight]

        closed, shapes = jax.make_jaxpr(lambda x: function(fetch, x), return_shape=True)(inputs)
        # No tracer may outlive its trace, so each gives way to its place among the weights.
        places = {id(stand_in): _Place(index) for index, stand_in in enumerate(fetched.values())}
        bare = closed.replace(
            consts=[places.get(id(x), x) for x in closed.consts], jaxpr=thinned(closed.jaxpr)
        )
        records.append((tuple(fetched), shapes, bare))

    with jax.core.eval_context():
        jax.eval_shape(enclosing)
    [(weights, shapes, bare)] = records

    def replay(arrays: Sequence[jax.Array], inputs: Sequence[Any]) -> Any:
        constants = [arrays[x] if isinstance(x, _Place) else x for x in bare.consts]
        results = jax.core.eval_jaxpr(bare.jaxpr, constants, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return weights, shapes, replay


class _Place(int):
    """An index into a program's weights."""


class StandIns(WeightSource):
    """For a trace that only looks at shapes. It notes the weights that are asked for."""

    traced = True

    def __init__(self) -> None:
        self.seen: dict[Weight, None] = {}

    def arrays(self, weights: Sequence[Weight], placement: Sharding | None) -> list[jax.Array]:
        return list(map(self.fetch, weights))

    def fetch(self, weight: Weight) -> jax.Array:
        self.seen[weight] = None
        return _zeros(weight)


def abstract(values: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtypes.canonical(x.dtype)), values)


def _zeros(weight: Weight) -> jax.Array:
    return jnp.zeros(weight.shape, dtypes.canonical(weight.dtype))


def _stays_known(value: Any) -> bool:
    return is_known(value) and (is_small(value) or is_host_only(value))
