"""The attributes that RNN, GRU and LSTM share, and running a cell in each direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from onnx2jax import dtypes
from onnx2jax.kernels import recurrent
from onnx2jax.kernels.kinks import clamp
from onnx2jax.kernels.recurrent import Cell, State, Sweep, Transform
from onnx2jax.lowering import Context
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.ops.nn import activations as functions
from onnx2jax.ops.tensor.indexing import check_lengths

Scan = Callable[[int, Cell, Sweep], tuple[jax.Array, State]]

# Each function, with the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., jax.Array], tuple[str, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (jnp.tanh, ()),
    "sigmoid": (functions.sigmoid, ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
    "elu": (functions.elu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "affine": (functions.affine, ("alpha", "beta")),
    "scaledtanh": (functions.scaled_tanh, ("alpha", "beta")),
}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def plain_scan(direction: int, cell: Cell, sweep: Sweep) -> tuple[jax.Array, State]:
    return recurrent.run(cell, sweep)


@dataclass(frozen=True)
class Recurrence:
    """The fields are the ONNX attributes."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    output_sequence: int = 0  # only ever said whether the first output may be omitted

    def clipped(self, x: jax.Array) -> jax.Array:
        return x if self.clip is None else clamp(x, -self.clip, self.clip)

    def functions(self, direction: int, defaults: Sequence[str]) -> list[Transform]:
        """One direction's activations, as many as there are `defaults`."""
        names = self.activations or [*defaults, *defaults]
        start, stop = direction * len(defaults), (direction + 1) * len(defaults)
        if len(names) < stop:
            raise ValueError(f"it needs {len(defaults)} activations for each direction: {names}")
        unused = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        bound: list[Transform] = []
        for name in names:
            function, parameters = choose("activations", name.lower(), _ACTIVATIONS)
            given = {key: unused[key].pop(0) for key in parameters if unused[key]}
            bound.append(partial(function, **given))
        return bound[start:stop]

    def run(
        self,
        ctx: Context,
        x: jax.Array,
        lengths: jax.Array | None,
        initial: Sequence[jax.Array | None],
        *,
        shape: tuple[int, int],
        project: Callable[[int, jax.Array], jax.Array],
        cell: Callable[[int], Cell],
        scan: Scan = plain_scan,
    ) -> tuple[jax.Array, ...]:
        """The operator's outputs. `shape` is the weights' (directions, hidden size).

        Given a direction's index, `project` computes the input's share of the gates, with the
        bias, `cell` makes the cell, and `scan` runs it.
        """
        require_one_of("layout", self.layout, (0, 1))
        reversals = choose("direction", self.direction, _REVERSED)
        if shape != (declared := (len(reversals), self.hidden_size or shape[1])):
            raise ValueError(f"(directions, hidden size) is {declared}, but {shape} in the weights")
        wide = dtypes.accumulator(x.dtype)
        steps = self._swapped(x).astype(wide)
        check_lengths(ctx, lengths, steps.shape[0])
        zeros = jnp.zeros((shape[0], steps.shape[1], shape[1]), wide)
        states = [zeros if s is None else self._swapped(s).astype(wide) for s in initial]
        outputs, lasts = [], []
        for d, back in enumerate(reversals):
            first = tuple(state[d] for state in states)
            output, last = scan(d, cell(d), Sweep(project(d, steps), first, lengths, back))
            outputs.append(output)
            lasts.append(last)
        y = jnp.stack(outputs, axis=1)
        finals = (self._swapped(jnp.stack(parts)) for parts in zip(*lasts, strict=True))
        results = (jnp.moveaxis(y, 2, 0) if self.layout else y, *finals)
        return tuple(result.astype(x.dtype) for result in results)

    def _swapped(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1) if self.layout else x
