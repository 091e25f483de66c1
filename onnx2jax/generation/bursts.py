"""Several steps of a direct call in one program, since Python takes a tenth of a small model's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.generation.interface import IDS
from onnx2jax.generation.sampling import INVALID, Sampler
from onnx2jax.generation.steps import Row
from onnx2jax.generation.variants import Choice

#: The most steps. An interrupt must wait for them.
LONGEST = 16


class Burst(NamedTuple):
    sampler: Sampler
    stops: Any
    #: The number of its first step among all, and the most steps to take.
    first: Any
    count: Any
    #: As `Chosen` has it.
    seen: Any
    ended: Any


class Taken(NamedTuple):
    count: Any
    #: (LONGEST, batch), of which the first `count` rows are the steps' tokens.
    tokens: Any
    ids: Any
    seen: Any
    ended: Any
    states: Any


def repeated(step: Callable[..., Any]) -> Callable[..., Taken]:
    """From a batch's step, a function that takes a `Choice` for each of several, and a `Burst`."""

    def function(weights: Any, choices: Choice, *arguments: Any) -> Taken:
        rows, burst = Row(*arguments[:-1]), arguments[-1]

        def once(taken: Taken) -> Taken:
            at = taken.count
            own = rows._replace(tokens={IDS: taken.ids}, past=rows.past + at, states=taken.states)
            logits, states, *_ = step(weights, jax.tree.map(lambda x: x[at], choices), *own)
            logits = burst.sampler.penalized(logits, taken.seen)
            tokens, ids, seen = burst.sampler.chosen(logits, burst.first + at, taken.seen)
            ended = taken.ended | jnp.isin(tokens, burst.stops) | (tokens == INVALID)
            return Taken(at + 1, taken.tokens.at[at].set(tokens), ids, seen, ended, states)

        blank, ids = jnp.zeros((LONGEST, len(rows.past)), np.int32), rows.tokens[IDS]
        start = Taken(jnp.int32(0), blank, ids, burst.seen, burst.ended, rows.states)
        return Taken(
            *lax.while_loop(lambda x: (x.count < burst.count) & ~x.ended.all(), once, start)
        )

    return function
