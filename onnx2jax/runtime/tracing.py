"""One stage of a graph, specialised to input shapes, as a pure function of its weights."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from onnx2jax import dtypes
from onnx2jax.ir.options import Options
from onnx2jax.lowering import Context, Weight
from onnx2jax.lowering.static import is_host_only, is_known, is_small
from onnx2jax.runtime.interpreter import interpret
from onnx2jax.runtime.planning import Stage
from onnx2jax.runtime.sharding import partitioned_by_xla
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


def trace_stage(
    stage: Stage,
    known: Mapping[str, Any],
    traced: Mapping[str, Any],
    options: Options,
    platform: str | None,
) -> Trace:
    """`known` holds the constants and the inputs to specialise on; `traced`, the other inputs."""
    names = tuple(traced)
    settled: dict[str, Any] = {}

    def outputs(fetch: Callable[[Weight], jax.Array], inputs: Sequence[Any]) -> list[Any]:
        ctx = Context(options, platform, fetch, interpret, deciding=stage.deciding)
        values = {**known, **dict(zip(names, inputs, strict=True))}
        with options.tracing(platform):
            results = zip(stage.graph.outputs, interpret(stage.graph, values, ctx), strict=True)
            settled.update((name, value) for name, value in results if _stays_known(value))
            return [ctx.array(values[name]) for name in stage.graph.outputs if name not in settled]

    # Which weights a program takes, and how they are packed, shows only while tracing it. So
    # trace once with stand-ins to list them, and again with them as arguments.
    stand_ins = StandIns()
    with jax.core.eval_context():
        shapes = jax.eval_shape(partial(outputs, stand_ins.fetch), abstract(list(traced.values())))
    weights = tuple(stand_ins.seen)

    def with_weights(arrays: Sequence[jax.Array], inputs: Sequence[Any]) -> list[Any]:
        return outputs(dict(zip(weights, arrays, strict=True)).__getitem__, inputs)

    def onnx_model(arrays: Sequence[jax.Array], *inputs: Any) -> Any:
        return partitioned_by_xla(with_weights, shapes, arrays, inputs)

    computed = tuple(name for name in stage.graph.outputs if name not in settled)
    labels = repr([node.label for node in stage.graph.walk()]).encode()
    return Trace(onnx_model, weights, computed, settled, f"onnx_model_{zlib.crc32(labels):x}")


class StandIns(WeightSource):
    """For a trace that only looks at shapes. It notes the weights that are asked for."""

    traced = True

    def __init__(self) -> None:
        self.seen: dict[Weight, None] = {}

    def arrays(self, weights: Sequence[Weight], placement: Sharding | None) -> list[jax.Array]:
        return list(map(self.fetch, weights))

    def fetch(self, weight: Weight) -> jax.Array:
        self.seen[weight] = None
        return jnp.zeros(weight.shape, dtypes.canonical(weight.dtype))


def abstract(values: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtypes.canonical(x.dtype)), values)


def _stays_known(value: Any) -> bool:
    return is_known(value) and (is_small(value) or is_host_only(value))
