"""Letting `checkify` see inside a call whose inputs are concrete.

`checkify` leaves its function's arguments concrete, so the call is a direct one, which it cannot
look into. JAX does not tell its trace from any other. So under any trace the model is also traced,
and the results are dropped: `checkify` checks them, and `jit` removes them.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import jax
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels import checks
from onnx2jax.runtime.executor import Executor
from onnx2jax.runtime.shortcuts import is_tracing
from onnx2jax.runtime.target import Target, choose_target
from onnx2jax.runtime.weight_cache import WeightSource


def is_recorded(arguments: Iterable[Any], weights: WeightSource) -> bool:
    """Whether the call is direct, yet within a trace that records work on concrete values too."""
    if not is_tracing() or choose_target(arguments, traced=weights.traced).traced:
        return False
    return isinstance(lax.neg(0), jax.core.Tracer)


def show_nodes(executor: Executor, feeds: Mapping[str, Any], weights: WeightSource) -> None:
    """Trace as much of the model as can be traced. The direct call reports what is wrong."""
    with suppress(Exception):
        supply = weights.supply(traced=True)
        executor.run(feeds, weights, Target(True, dtypes.x64_enabled(), None, None, supply=supply))


def show_outputs(outputs: list[Any]) -> None:
    """For the nodes that no trace reaches, as behind a shape that depends on values."""
    for y in jax.tree.leaves(outputs):
        if isinstance(y, jax.Array):
            checks.show_nans(y)
