"""Bodies and branches that may never run, and so must not fail while they are traced."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.dtypes import DType
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.ir import Graph
from onnx2jax.lowering import Array, Context, NeedsHost, Value
from onnx2jax.lowering.faults import IGNORED


def empty_outputs(ctx: Context, body: Graph, inputs: Sequence[Value], first: int) -> list[Array]:
    """What a loop of no iterations collects from its body's outputs, from the `first` on.

    Their types come from a trial of the body. Most bodies that fail it read from an empty tensor,
    so the second trial gives those one row. The file's declarations, often stale, come last.
    """
    if first >= len(body.outputs):
        return []
    outer = {name: ctx.values[name] for name in body.captures}
    changes: list[Callable[[Any], Any]] = [lambda x: x, _inhabited]
    for change in changes:
        with suppress(OperatorError, DynamicShapeError, NeedsHost):
            values = {name: change(x) for name, x in outer.items()}
            trial = replace(ctx, values=values, faults=IGNORED)
            samples = _samples(trial, body, [*map(change, inputs)], first)
            return [zeros([0, *x.shape], x.dtype) for x in samples]
    declared = body.declared[first:]
    if untyped := [spec.name for spec in declared if spec.dtype is None]:
        raise ValueError(
            f"it never runs its body, and cannot tell the type of the output {untyped[0]!r}. "
            "Declare that type in the body"
        )
    sizes = ([size if isinstance(size, int) else 0 for size in x.shape or ()] for x in declared)
    return [zeros([0, *shape], x.dtype) for shape, x in zip(sizes, declared, strict=True)]


def _samples(ctx: Context, body: Graph, inputs: Sequence[Value], first: int) -> list[Array]:
    samples: list[Array] = []

    def run() -> None:
        samples.extend(ctx.run(body, inputs)[first:])

    if ctx.eager:
        run()
    else:
        jax.eval_shape(run)  # nothing of the body may reach the program
    return samples


def _inhabited(x: Any) -> Any:
    if 0 not in getattr(x, "shape", ()):
        return x
    return zeros([1 if size == 0 else size for size in x.shape], x.dtype)


def zeros(shape: Sequence[int], dtype: DType | None) -> Array:
    """Known ones, unless a size is symbolic."""
    symbolic = any(map(jax.export.is_symbolic_dim, shape))
    return jnp.zeros(shape, dtype) if symbolic else np.zeros(shape, dtype)


def failure(ctx: Context, trace: Callable[[], object]) -> OperatorError | None:
    """The error that tracing a subgraph gives, if any."""
    try:
        ctx.faults.apart(jax.eval_shape, trace)
    except OperatorError as error:
        return error
    return None
