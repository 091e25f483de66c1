"""A step as an ordinary call of the model for each sequence, cut to its true lengths.

It serves what padding cannot, and it says what is wrong with lengths that the model refuses.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import OperatorError
from onnx2jax.generation.batching import each_row
from onnx2jax.generation.prompts import arrays_for
from onnx2jax.generation.steps import Form, Result, Row, Step
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.weight_cache import WeightSource


def at_true_lengths(
    runner: Runner,
    step: Step,
    form: Form,
    rows: Row,
    source: int | None,
    weights: WeightSource,
    target: Target,
) -> Result:
    """The lengths must be known, even under a transformation."""
    interface = step.interface

    def one(new: int, past: int, row: Row) -> Result:
        def true_part(name: str, x: Any) -> Any:
            slot, axis = interface.slots.get(name), interface.source_axis(name)
            if slot and slot.kind == "growing":
                return x.take(np.arange(slot.rows(past)), slot.axis - 1)
            return x.take(np.arange(source), axis - 1) if source and axis else x

        held = {name: true_part(name, x) for name, x in (row.states | row.context).items()}
        tokens = {name: x[:new] for name, x in row.tokens.items()}
        feeds = interface.feeds(tokens, past, past + new, held) | step.settings(new)
        try:
            outputs = runner.run(feeds, weights)
        except OperatorError as error:
            raise OperatorError(f"with a sequence of {past + new} tokens, {error}") from error
        step.check({**feeds, **outputs}, outputs["logits"])
        outputs = jax.tree.map(arrays_for(outputs).asarray, outputs)
        return step.finished(form, row, outputs["logits"], outputs, np.True_)

    lengths = [*zip(rows.new.tolist(), rows.past.tolist(), strict=True)]
    if target.traced and len({*lengths}) == 1:
        return Result(*each_row(partial(one, *lengths[0]), rows))
    rows = jax.tree.map(arrays_for(rows).asarray, rows)
    results = [one(*own, jax.tree.map(lambda x, i=i: x[i], rows)) for i, own in enumerate(lengths)]
    return Result(*jax.tree.map(lambda *each: jnp.stack(each), *results))
