"""`checkpoint=True`: a backward pass that keeps only what passes between blocks of a program.

The blocks are cut from the finished trace, so it does not matter how its nodes were evaluated.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun

from onnx2jax.runtime import jaxprs
from onnx2jax.support import compat

_TYPICAL_SIZE = 16  # for a size that an export leaves symbolic


def in_blocks(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with each block of it computed again in the backward pass."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, values = closed.jaxpr, jaxprs.arguments(closed, jax.tree.leaves(args))
    eqns = [_with_blocks_inside(eqn) for eqn in jaxpr.eqns]
    last_read = {x: place for place, eqn in enumerate(eqns) for x in jaxprs.reads([eqn])}
    last_read |= dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(eqns))
    varying = set(jaxpr.invars)
    for eqn in eqns:
        if not varying.isdisjoint(jaxprs.reads([eqn])):
            varying.update(eqn.outvars)
    for start, stop in _blocks(eqns, last_read, varying):
        block = eqns[start:stop]
        made = dict.fromkeys(x for eqn in block for x in eqn.outvars)
        inputs = [x for x in dict.fromkeys(jaxprs.reads(block)) if x not in made]
        outputs = [x for x in made if last_read.get(x, 0) >= stop]
        run = partial(jaxprs.evaluate, block, inputs, outputs, *jaxprs.read(values, inputs))
        results = compat.checkpointed(run, (values[x] for x in inputs if x in varying))
        values.update(zip(outputs, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxprs.read(values, jaxpr.outvars))


def _with_blocks_inside(eqn: Any) -> Any:
    """A loop would otherwise keep the values of all its iterations, and a branch all its own."""

    def cut(closed: Any) -> Any:
        return jax.make_jaxpr(partial(in_blocks, jaxpr_as_fun(closed)))(*closed.in_avals)

    params = eqn.params
    if eqn.primitive is lax.scan_p:
        return eqn.replace(params=params | {"jaxpr": cut(params["jaxpr"])})
    if eqn.primitive is lax.cond_p and "branches_platforms" not in params:
        return eqn.replace(params=params | {"branches": tuple(map(cut, params["branches"]))})
    return eqn


def _blocks(
    eqns: Sequence[Any], last_read: dict[Any, int], varying: set[Any]
) -> Iterator[tuple[int, int]]:
    """Where each starts and stops. Of n equal layers a block has about sqrt(n), since the values
    that are kept and a block's own then weigh the same.

    A block ends where the least is in use, such as after a residual connection.
    """
    made, changes = [0] * len(eqns), [0] * (len(eqns) + 1)
    for place, eqn in enumerate(eqns):
        for x in (x for x in eqn.outvars if x in varying):
            made[place] += (size := _elements(x))
            changes[place + 1] += size
            changes[min(last_read.get(x, place) + 1, len(eqns))] -= size
    in_use, total = [*accumulate(changes)], [*accumulate(made, initial=0)]
    # The norm of the sizes is sqrt(n) layers' worth, and takes no account of the tiny ones.
    least, start = max(math.hypot(*made), 1), 0
    while start < len(eqns):
        stop = len(eqns)
        if total[-1] - total[start] >= 2 * least:
            first, last = (bisect_left(total, total[start] + n * least) for n in (1, 2))
            stop = min(range(first, last + 1), key=in_use.__getitem__)
        yield start, stop
        start = stop


def _elements(x: Any) -> int:
    return math.prod(n if isinstance(n, int) else _TYPICAL_SIZE for n in x.aval.shape)
