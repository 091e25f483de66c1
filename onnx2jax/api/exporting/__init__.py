"""Exporting a model to StableHLO through `jax.export`, with its dimensions kept symbolic."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.api.exporting.dimensions import dimensions
from onnx2jax.api.exporting.errors import Unexportable
from onnx2jax.api.exporting.evaluation import SymbolicEvaluator
from onnx2jax.errors import DynamicShapeError, InputError, OperatorError
from onnx2jax.ir import ValueSpec
from onnx2jax.sizes.symbolic import ExportScope, NeedsConstraint, with_simplified_shape

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# Every trace but the last adds a constraint, so this also limits the number of traces.
_MOST_CONSTRAINTS = 64


def export(
    function: Callable[..., Any],
    specs: Sequence[ValueSpec],
    dims: Mapping[str, int | str],
    platforms: Sequence[str] | None,
    extra: Sequence[jax.ShapeDtypeStruct],
) -> jax.export.Exported:
    """`function` takes what runs its nodes, one array for each spec, and then `extra`."""
    platforms = [platforms] if isinstance(platforms, str) else platforms
    if platforms is not None and not (platforms and set(platforms) <= set(_PLATFORMS)):
        raise InputError(f"platforms must be among {_PLATFORMS}, but they are {platforms}.")
    platforms = platforms and list(dict.fromkeys(platforms))
    axes, constraints = dimensions(specs, dims)
    types = [dtypes.canonical(spec.dtype or "") for spec in specs]

    budget = iter(range(_MOST_CONSTRAINTS + 2 * len(constraints.sizes)))
    while True:
        scope = ExportScope(constraints)
        evaluator = SymbolicEvaluator(scope, budget)
        sizes = {name: scope.size(formula) for name, formula in constraints.sizes.items()}
        shapes = [[sizes[x] if isinstance(x, str) else x for x in shape] for shape in axes]
        structs = [*map(jax.ShapeDtypeStruct, shapes, types), *extra]
        try:
            jitted = jax.jit(_checked(partial(function, evaluator), scope))
            return jax.export.export(jitted, platforms=platforms)(*structs)
        except NeedsConstraint as need:
            constraints = need.constraints
        except Unexportable as error:
            raise DynamicShapeError(str(error)) from None
        except (OperatorError, DynamicShapeError) as error:
            if not scope.is_stale:
                raise evaluator.failures.with_remedy(error) from error
            constraints = scope.constraints
        finally:
            scope.is_tracing = False


def _checked(function: Callable[..., Any], scope: ExportScope) -> Callable[..., Any]:
    def exported(*args: jax.Array) -> Any:
        outputs = function(*map(with_simplified_shape, args))
        if scope.is_stale:
            raise NeedsConstraint(scope.constraints)
        return outputs

    return exported
