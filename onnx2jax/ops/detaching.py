"""Taking the arrays out of a job, so that it can be traced again after its own trace has ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from onnx2jax.kernels.late_choice import Arrays
from onnx2jax.lowering import Context, Tensor, Weight
from onnx2jax.support.invertible import Invertible

#: Computes a job in plain JAX. It takes a context, the job and its weights, and holds no tracer.
Twin: TypeAlias = Callable[..., jax.Array]
Result = TypeVar("Result")


class Work(NamedTuple):
    """A twin's arguments. The job is a pytree."""

    ctx: Context
    job: Any
    weights: Sequence[Tensor]

    def by(self, twin: Twin) -> jax.Array:
        return twin(self.ctx, self.job, *self.weights)


class _Place(int):
    """An index into the operands."""


@dataclass(frozen=True)
class Detached:
    """Work with a place for each of its arrays: first those of the job, and then the weights."""

    work: Work
    packed: dict[Weight, _Place]
    #: How many of the operands are weights.
    weights: int

    def attached(self, operands: Arrays, platform: str | None = None, native: bool = True) -> Work:
        def filled(x: Any) -> Any:
            return operands[x] if isinstance(x, _Place) else x

        ctx, job, weights = self.work
        fetch = partial(ctx.supply.give, {w: operands[at] for w, at in self.packed.items()})
        ctx = replace(ctx, platform=platform, fetch=fetch, native=native, traced={})
        return Work(ctx, jax.tree.map(filled, job), [*map(filled, weights)])

    def run(
        self,
        function: Callable[[Work], Result],
        operands: Arrays,
        platform: str | None = None,
        native: bool = True,
    ) -> Result:
        with self.work.ctx.options.tracing(platform):
            return function(self.attached(operands, platform, native))


def detach(work: Work, packings: Callable[[], Sequence[Any]]) -> tuple[Detached, Arrays]:
    """Also the operands. Those of a `Weight` are its `packings`, from which a twin gets it back."""
    ctx, operands = work.ctx, list[jax.Array]()

    def place(x: Tensor) -> _Place:
        operands.append(ctx.array(x))
        return _Place(len(operands) - 1)

    job = jax.tree.map(lambda x: place(x) if isinstance(x, jax.Array) else x, work.job)
    count = len(operands)
    weights: Sequence[Any] = work.weights
    if all(isinstance(w, Weight) for w in weights):
        packed = {w: place(w) for w in _with_originals(ctx, packings())}
    else:
        weights, packed = [*map(place, weights)], {}
    blank = Context(ctx.options, None, replace(ctx.supply, held=frozenset(packed)))
    return Detached(Work(blank, job, weights), packed, len(operands) - count), operands


def _with_originals(ctx: Context, packings: Sequence[Weight]) -> list[Weight]:
    """Only those that there is no other way to get."""
    lossy = (w for w in packings if not isinstance(w.recipe, Invertible))
    return [*packings, *(x for w in lossy if not ctx.supply.is_from_file(w) for x in w.operands)]
