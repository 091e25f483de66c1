"""Letting `checkify` see inside a call whose inputs are concrete.

`checkify` leaves its function's arguments concrete, so the call is a direct one, which it cannot
look into. JAX does not tell its trace from any other. So under any trace the model is also traced,
and the results are dropped: `checkify` checks them, and `jit` removes them.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
from jax import lax

from onnx2jax import dtypes
from onnx2jax.kernels import checks
from onnx2jax.runtime.executor import Executor
from onnx2jax.runtime.plans import Plans
from onnx2jax.runtime.target import Target, is_tracing
from onnx2jax.runtime.weight_cache import WeightSource


def is_recording() -> bool:
    """Whether a trace is going on that records work on concrete values too."""
    return is_tracing() and isinstance(lax.neg(0), jax.core.Tracer)


def show_nodes(plans: Plans, feeds: Mapping[str, Any], weights: WeightSource) -> None:
    """Trace as much of the model as can be traced. The direct call reports what is wrong."""
    target = Target(True, dtypes.x64_enabled(), None, None, supply=weights.supply(traced=True))
    with suppress(Exception):
        plan = plans.plan(plans.planner(plans.module.graph), target, feeds)
        Executor(plans, weights, target).outputs(plan, feeds)


def show_outputs(outputs: list[Any]) -> None:
    """For the nodes that no trace reaches, as behind a shape that depends on values."""
    for y in jax.tree.leaves(outputs):
        if isinstance(y, jax.Array):
            checks.show_nans(y)
