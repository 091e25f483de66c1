"""One program for a batch, from the traces of a step for one sequence."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.generation.steps import Form, Result, Row, Step
from onnx2jax.generation.variants import UNSERVED, Choice
from onnx2jax.kernels.vmapping import largest
from onnx2jax.runtime.tracing import Trace


def for_batch(step: Step, form: Form, traces: Mapping[int, Trace]) -> Trace:
    """Its function takes the weights, the sequences' `Choice`, and then the fields of `Row`."""
    weights = tuple(dict.fromkeys(weight for trace in traces.values() for weight in trace.weights))

    def function(arrays: list[jax.Array], choice: Choice, *rows: Any) -> Result:
        by_weight = dict(zip(weights, arrays, strict=True))

        def by_variant(index: int) -> Any:
            own = [by_weight[weight] for weight in traces[index].weights]
            one = partial(step.result, traces[index], form, own)
            return each_row(one, choice.words, Row(*rows))

        def with_variant(index: int, result: Result) -> Any:
            return jax.tree.map(partial(_where, choice.variant == index), by_variant(index), result)

        if len(traces) == 1:
            result = by_variant(*traces)
        else:
            result = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(by_variant, min(traces))))
            for index in traces:
                is_needed = largest(jnp.asarray(choice.variant == index))
                result = lax.cond(is_needed, partial(with_variant, index), lambda x: x, result)
        sound = result.sound & (choice.variant != UNSERVED)
        return Result(*result._replace(values=_where(sound, result.values, np.nan), sound=sound))

    return replace(traces[min(traces)], function=function, weights=weights)


def each_row(function: Callable[..., Any], *arguments: Any) -> Any:
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda y: y[None], function(*jax.tree.map(lambda x: x[0], arguments)))


def _where(rows: Any, x: jax.Array, otherwise: Any) -> jax.Array:
    return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, otherwise)
