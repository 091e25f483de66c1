"""RNN, GRU and LSTM. Each is one scan, so compile time does not grow with the sequence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.kernels import recurrent
from onnx2jax.kernels.normalization import widened
from onnx2jax.kernels.recurrent import Cell, RnnDirection, State, Transform
from onnx2jax.kernels.subgradients import clamp
from onnx2jax.kernels.table import LSTM
from onnx2jax.lowering import Context, Tensor, lowering
from onnx2jax.lowering.registry import flops_rule
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.ops.dispatch import run_job
from onnx2jax.ops.math.products import product
from onnx2jax.ops.nn import activations
from onnx2jax.ops.tensor.indexing import check_lengths
from onnx2jax.padding import Call, Padded, capacity, padding_rule, require, same, traced
from onnx2jax.padding.values import fixed_along, masked, same_shape, with_sizes
from onnx2jax.sizes.expressions import Size, is_proved, note_product

Scan = Callable[[int, RnnDirection], tuple[jax.Array, State]]

# Each function, with the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., jax.Array], tuple[str, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (jnp.tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "elu": (activations.elu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "affine": (activations.affine, ("alpha", "beta")),
    "scaledtanh": (activations.scaled_tanh, ("alpha", "beta")),
}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Recurrence:
    """What the three share. The fields are the ONNX attributes."""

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
        times_w: Callable[[int], Transform],
        b: jax.Array | None,
        lengths: jax.Array | None,
        initial: Sequence[jax.Array | None],
        shape: tuple[int, ...],
        cell: Callable[[int], Cell],
        scan: Scan | None = None,
    ) -> tuple[jax.Array, ...]:
        """The operator's outputs. `shape` is the weights' (directions, hidden size).

        Given a direction's index, `times_w` gives the product with the input's weights, `cell`
        makes the cell, and `scan` runs it.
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
            step, gates = cell(d), times_w(d)(steps)
            gates += 0 if b is None else widened(b[d]).reshape(2, -1).sum(axis=0)
            sweep = RnnDirection(gates, first, lengths, back)
            output, last = scan(d, sweep) if scan else recurrent.run(step, sweep)
            outputs.append(output)
            lasts.append(last)
        y = jnp.stack(outputs, axis=1)
        finals = (self._swapped(jnp.stack(parts)) for parts in zip(*lasts, strict=True))
        results = (jnp.moveaxis(y, 2, 0) if self.layout else y, *finals)
        return tuple(result.astype(x.dtype) for result in results)

    def _swapped(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1) if self.layout else x


@lowering("RNN", raw=("w", "r"))
def rnn(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    r: Tensor,
    b: jax.Array | None = None,
    sequence_lens: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    **attributes: Any,
) -> tuple[jax.Array, ...]:
    spec, times_w = Recurrence(**attributes), partial(_product, ctx, w)

    def cell(d: int) -> Cell:
        return recurrent.elman(_product(ctx, r, d), spec.functions(d, ["Tanh"]), spec.clipped)

    return spec.run(ctx, x, times_w, b, sequence_lens, [initial_h], r.shape[::2], cell)


@lowering("GRU", raw=("w", "r"))
def gru(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    r: Tensor,
    b: jax.Array | None = None,
    sequence_lens: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[jax.Array, ...]:
    spec, times_w, hidden = Recurrence(**attributes), partial(_product, ctx, w), r.shape[2]
    # The state's bias for the candidate may be subject to the reset gate, so it stays in the cell.
    early = None if b is None else b.at[:, 5 * hidden :].set(0)

    def cell(d: int) -> Cell:
        candidate = _product(ctx, r, d, start=2 * hidden)
        return recurrent.gru(
            _product(ctx, r, d, stop=2 * hidden),
            candidate if b is None else lambda h: candidate(h) + b[d, 5 * hidden :],
            spec.functions(d, ["Sigmoid", "Tanh"]),
            spec.clipped,
            linear_before_reset=bool(linear_before_reset),
        )

    return spec.run(ctx, x, times_w, early, sequence_lens, [initial_h], r.shape[::2], cell)


@lowering("LSTM", raw=("w", "r"))
def lstm(
    ctx: Context,
    x: jax.Array,
    w: Tensor,
    r: Tensor,
    b: jax.Array | None = None,
    sequence_lens: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    initial_c: jax.Array | None = None,
    p: jax.Array | None = None,
    **attributes: Any,
) -> tuple[jax.Array, ...]:
    products = partial(_product, ctx, w), partial(_product, ctx, r)
    states = b, sequence_lens, initial_h, initial_c, p

    def scan(direction: int, sweep: RnnDirection) -> tuple[jax.Array, State]:
        matrix = ctx.derived(_transposed_rows, r, direction=direction, start=0, stop=None)
        y = run_job(ctx, LSTM, sweep, matrix, plain=_usual_lstm)
        return y[:-2], (y[-2], y[-1])

    names = [name.lower() for name in attributes.get("activations", ())]
    is_usual = names == ["sigmoid", "tanh", "tanh"] * (len(names) // 3) and p is None
    is_usual &= attributes.get("clip") is None and not attributes.get("input_forget")
    if ctx.native and is_usual and r.shape[1] == 4 * r.shape[2]:
        attributes["scan"] = scan
    return lstm_by_products(ctx, x, *products, *states, shape=r.shape[::2], **attributes)


def _usual_lstm(ctx: Context, sweep: RnnDirection, matrix: Tensor) -> jax.Array:
    functions = Recurrence().functions(0, ["Sigmoid", "Tanh", "Tanh"])
    recur = partial(product, ctx, w=matrix)
    outputs, last = recurrent.run(
        recurrent.lstm(recur, functions, lambda x: x, None, coupled=False), sweep
    )
    return jnp.concatenate([outputs, jnp.stack(last)])


def lstm_by_products(
    ctx: Context,
    x: jax.Array,
    times_w: Callable[[int], Transform],
    times_r: Callable[[int], Transform],
    b: jax.Array | None,
    sequence_lens: jax.Array | None,
    initial_h: jax.Array | None,
    initial_c: jax.Array | None,
    p: jax.Array | None,
    *,
    shape: tuple[int, ...],
    input_forget: int = 0,
    scan: Scan | None = None,
    **attributes: Any,
) -> tuple[jax.Array, ...]:
    """LSTM with weights in any form: for a direction, `times_w` and `times_r` give the products.

    `shape` is (directions, hidden size).
    """
    spec = Recurrence(**attributes)

    def cell(d: int) -> Cell:
        functions = spec.functions(d, ["Sigmoid", "Tanh", "Tanh"])
        recur, peepholes = times_r(d), None if p is None else p[d]
        return recurrent.lstm(recur, functions, spec.clipped, peepholes, coupled=bool(input_forget))

    return spec.run(ctx, x, times_w, b, sequence_lens, [initial_h, initial_c], shape, cell, scan)


def _product(
    ctx: Context, weights: Tensor, direction: int, start: int = 0, stop: int | None = None
) -> Transform:
    matrix = ctx.derived(_transposed_rows, weights, direction=direction, start=start, stop=stop)
    return lambda x: product(ctx, x, matrix).astype(x.dtype)


def _transposed_rows(w: jax.Array, *, direction: int, start: int, stop: int | None) -> jax.Array:
    return widened(w[direction, start:stop].T)


@padding_rule("RNN", "GRU", "LSTM")
def padded_recurrence(call: Call) -> Any:
    rows = 0 if call["layout"] else 1
    states = [name for name in ("initial_h", "initial_c") if call[name] is not None]
    batch = call["x"].shape[rows]
    for name in states:
        batch = same(batch, call[name].shape[rows])
    if call["sequence_lens"] is not None:
        [batch] = same_shape([batch], call["sequence_lens"].shape)
    changes = {name: fixed_along(call[name], [1 - rows, 2]) for name in states}
    changes["x"], limits = fixed_along(call["x"], [2]), call["sequence_lens"]
    steps, quantizes = changes["x"].shape[1 - rows], call.node.op_type == "DynamicQuantizeLSTM"
    if limits is not None:
        call.check_true_lengths(limits, steps)
    if isinstance(steps, Size) or quantizes:
        require(is_proved(steps) or steps > 0)
        lengths = jnp.full(capacity(batch), traced(steps), np.int32)
        lengths = lengths if limits is None else jnp.minimum(call.padded(limits).array, lengths)
        limits = Padded(lengths, (batch,))
    changes["sequence_lens"] = limits
    if quantizes:  # by the range of all rows, so padded ones must start at zero and take no step
        changes = {name: masked(x, 0) for name, x in changes.items()}
    note_product(steps, batch, math.prod(call["w"].shape) + math.prod(call["r"].shape))
    y, *lasts = call.unchecked().run(**changes)
    if is_proved(steps) and call["sequence_lens"] is None:
        # A length of zero clears the state, but a sequence of no steps leaves it as it was.
        for index, name in enumerate(("initial_h", "initial_c")[: len(lasts)]):
            if name in states and lasts[index] is not None:
                first = call.padded(call[name]).array
                lasts[index] = jnp.where(traced(steps) > 0, lasts[index], first)
    if call["layout"]:
        return *with_sizes([y], (batch, steps)), *with_sizes(lasts, (batch,))
    return *with_sizes([y], (steps, 0, batch)), *with_sizes(lasts, (0, batch))


@flops_rule("RNN", "GRU", "LSTM")
def recurrence_flops(x: Shaped) -> Any:
    return math.prod(x.shape(0)[:2]) * (x.size(1) + x.size(2))
