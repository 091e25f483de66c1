"""One stage of a graph, specialised to input shapes, as a jitted function of its weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.lowering import Context, Weight
from onnx2jax.lowering.options import Options
from onnx2jax.lowering.static import is_host_only, is_known, is_small
from onnx2jax.runtime.interpreter import interpret
from onnx2jax.runtime.sharding import partitioned_by_xla
from onnx2jax.runtime.stages import Stage
from onnx2jax.runtime.weight_cache import WeightList

# XLA stops at 256 bits. Where there are wider vectors, elementwise kernels gain a sixth from them.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@dataclass(frozen=True)
class Program:
    #: Maps (the arrays of `weights`, *the traced inputs) to the outputs that `computed` names.
    function: Any
    weights: WeightList
    computed: tuple[str, ...]
    #: The outputs that tracing alone has settled.
    known: Mapping[str, Any]
    donated: Collection[str]

    def run(
        self, weights: list[jax.Array], inputs: dict[str, Any], *, direct: bool
    ) -> dict[str, Any]:
        if self.donated:
            inputs = _separated(inputs, self.donated)
        outputs = self.function(weights, *inputs.values())
        if direct and np.ndarray in map(type, inputs.values()):
            # JAX reads a NumPy array as it runs, and the caller may refill it once we return.
            jax.tree.leaves(outputs)[0].block_until_ready()
        return dict(zip(self.computed, outputs, strict=True))


def build_program(
    stage: Stage,
    known: Mapping[str, Any],
    traced: Mapping[str, Any],
    options: Options,
    platform: str | None,
    donated: Collection[str] = (),
) -> Program:
    """`known` holds the constants and the inputs to specialise on; `traced`, the other inputs."""
    names = tuple(traced)
    settled: dict[str, Any] = {}

    def outputs(fetch: Callable[[Weight], jax.Array], inputs: Sequence[Any]) -> list[Any]:
        ctx = Context(options, platform, fetch, interpret, deciding=stage.deciding)
        values = {**known, **dict(zip(names, inputs, strict=True))}
        with options.tracing():
            results = zip(stage.graph.outputs, interpret(stage.graph, values, ctx), strict=True)
            settled.update((name, value) for name, value in results if _stays_known(value))
            return [ctx.array(values[name]) for name in stage.graph.outputs if name not in settled]

    # Which weights a program takes, and how they are packed, shows only while tracing it. So
    # trace once with stand-ins to list them, and again with them as arguments.
    wanted: dict[Weight, None] = {}

    def record(weight: Weight) -> jax.Array:
        wanted[weight] = None
        return stand_in(weight)

    with jax.core.eval_context():
        shapes = jax.eval_shape(partial(outputs, record), abstract(list(traced.values())))
    weights = tuple(wanted)

    def with_weights(arrays: Sequence[jax.Array], inputs: Sequence[Any]) -> list[Any]:
        return outputs(dict(zip(weights, arrays, strict=True)).__getitem__, inputs)

    def onnx_model(arrays: Sequence[jax.Array], *inputs: Any) -> Any:
        return partitioned_by_xla(with_weights, shapes, arrays, inputs)

    computed = tuple(name for name in stage.graph.outputs if name not in settled)
    function = jax.jit(
        onnx_model,
        donate_argnums=[1 + i for i, name in enumerate(names) if name in donated],
        compiler_options=_CPU_OPTIONS if platform == "cpu" else None,
    )
    return Program(function, WeightList(weights), computed, settled, donated)


def stand_in(weight: Weight) -> jax.Array:
    """Takes a weight's place in a trace that only looks at shapes."""
    return jnp.zeros(weight.shape, dtypes.canonical(weight.dtype))


def abstract(values: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtypes.canonical(x.dtype)), values)


def _separated(inputs: dict[str, Any], donated: Collection[str]) -> dict[str, Any]:
    """One array cannot be both donated and passed again, as one `zeros` for two states would be."""
    inputs = dict(inputs)
    for name in inputs.keys() & donated:
        array = inputs[name]
        if isinstance(array, jax.Array) and sum(x is array for x in inputs.values()) > 1:
            inputs[name] = array.copy()
    return inputs


def _stays_known(value: Any) -> bool:
    return is_known(value) and (is_small(value) or is_host_only(value))
