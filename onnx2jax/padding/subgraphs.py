"""What branches and loops share: tracing a subgraph on padded values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.ir import Graph
from onnx2jax.lowering import Context, NeedsHost
from onnx2jax.lowering.faults import Faults
from onnx2jax.padding.call import Call
from onnx2jax.padding.interpreter import run_nodes
from onnx2jax.padding.values import Padded, is_varying, same_shape, varying_sizes, vector
from onnx2jax.sizes.expressions import is_data_dependent


@dataclass(frozen=True, eq=False)
class Traced:
    """A branch or a body, traced ahead of the control flow that needs to know its results."""

    jaxpr: Any
    #: Of the results, and of the fault.
    outputs: tuple[Any, Any]
    has_checks: bool
    faults: Faults

    @staticmethod
    def of(call: Call, function: Callable[..., Any], *arguments: Any) -> "Traced":
        counts = []

        def checked(*arguments: Any) -> Any:
            with call.env.nested() as checks:
                results = call.ctx.faults.isolated(function, *arguments)
            counts.append(len(checks))
            return results, reduce(lax.bitwise_and, [x for _, x in checks], jnp.array(True))

        jaxpr, (types, _) = jax.make_jaxpr(checked, return_shape=True)(*arguments)
        return Traced(jaxpr, types, any(counts), call.ctx.faults)

    @property
    def types(self) -> Any:
        return self.outputs[0]

    def __call__(self, *arguments: Any) -> tuple[Any, jax.Array]:
        """The function's results, and whether its checks have passed."""
        leaves = jax.tree.leaves(arguments)
        *arrays, passed = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *leaves)
        results, fault = jax.tree.unflatten(jax.tree.structure(self.outputs), arrays)
        self.faults.add(fault)
        return results, passed


def run_subgraph(
    call: Call, graph: Graph, inputs: Sequence[Any] = (), step: Any = None
) -> list[Any]:
    """A subgraph's outputs. The context binds its inputs, and gives each step its own key."""
    outputs: list[Any] = []

    def run_graph(graph: Graph, values: dict[str, Any], _: Context) -> list[Any]:
        run_nodes(graph, values, call.ctx, call.env)
        outputs.extend(values[name] for name in graph.outputs)
        return []

    replace(call.ctx, values=call.values, run_graph=run_graph).run(graph, inputs, step=step)
    return outputs


def check_sizes(call: Call) -> None:
    """With samples, what a body assumes of a size holds outside too, so the host must check it."""
    if not call.env.can_fall_back:
        return
    reads = [call.values[name] for name in call.node.reads]
    if not is_varying(reads):
        raise NeedsHost("has a subgraph whose shapes depend on values")
    if any(map(is_data_dependent, varying_sizes(reads))):
        raise call.no_rule("of a size that depends on values")


def tensors(call: Call, values: Sequence[Any]) -> list[Padded]:
    if not all(hasattr(x, "shape") for x in values):
        raise call.no_rule("with sequences or optionals")
    padded = [*map(call.padded, values)]
    if call.env.can_fall_back and any(map(is_data_dependent, varying_sizes(padded))):
        raise call.no_rule("of a size that depends on values")
    return padded


def like(call: Call, values: list[Any], models: list[Padded]) -> list[jax.Array]:
    """Their arrays, which must have the models' shapes, and get their capacity."""
    for x, model in zip(values, models, strict=True):
        same_shape(x.shape, model.shape)
    pairs = zip(tensors(call, values), models, strict=True)
    return [x.resized(model.data.shape).array for x, model in pairs]


def scalar(call: Call, x: Any) -> jax.Array:
    """The one element of a condition or a limit. An absent condition is true."""
    return jnp.array(True) if x is None else call.padded(call.op("Reshape", x, vector([]))).array
