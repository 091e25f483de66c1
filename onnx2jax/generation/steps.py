"""One step of a decoder for one sequence: what goes into its graph, and what comes out."""

from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.generation import graphs
from onnx2jax.generation.interface import (
    EMBEDDINGS,
    IDS,
    KEPT,
    MASK,
    POSITIONS,
    Interface,
    Slot,
    refuse,
)
from onnx2jax.ir import Graph, Module
from onnx2jax.ir.views import views_of
from onnx2jax.kernels.padding import resized
from onnx2jax.padding import GUARDS_PASSED, SIZES, Clipped, NoRule, PaddedInputs, Padder, Varies
from onnx2jax.padding.values import same_shape
from onnx2jax.runtime.planning import Planner
from onnx2jax.runtime.target import Target
from onnx2jax.runtime.tracing import Trace, trace_stage
from onnx2jax.sizes.expressions import require, same

Kind = Literal["prompt", "more", "scores"]

_GRAPHS = {
    "prompt": graphs.for_prompts,
    "more": graphs.for_more_tokens,
    "scores": graphs.for_scores,
}
_NEW, _PAST, _SOURCE = range(3)
# The most words that the true sizes may take. XLA drops those that go unused.
_ROOM = 1 << 16


class Lengths(NamedTuple):
    """Of a step's tokens, of those before them, and of the encoder's input."""

    new: int
    past: int
    source: int


class Form(NamedTuple):
    """The room that a step has for each of its lengths."""

    width: int
    #: The width for a prompt.
    capacity: int
    is_ragged: bool
    pads_source: bool


class Row(NamedTuple):
    """One sequence's arguments, or with a batch axis those of all."""

    #: Their ids, and perhaps their embeddings, padded on the right.
    tokens: dict[str, Any]
    new: Any
    past: Any
    #: As `Cache` has them.
    states: dict[str, Any]
    context: dict[str, Any]


class Result(NamedTuple):
    #: The last token's logits, or each token's score of the next. NaN unless it is `sound`.
    values: jax.Array
    #: By the model's input.
    slots: dict[str, jax.Array]
    sound: jax.Array
    #: Empty, with an axis as long as the vocabulary.
    vocabulary: Any


@dataclass(frozen=True, eq=False)
class Step:
    kind: Kind
    interface: Interface
    #: The optimised one.
    module: Module

    @cached_property
    def graph(self) -> Graph:
        return _GRAPHS[self.kind](self.module, self.interface)

    def feeds(self, form: Form, row: Row) -> dict[str, Any]:
        held = {**row.states, **row.context}
        return self.interface.feeds(row.tokens, row.past, form.capacity, held)

    def settings(self, width: int) -> dict[str, Any]:
        kept = width if self.kind == "scores" else 1
        return self.interface.settings(is_first=self.kind != "more", kept=kept)

    def trace(self, form: Form, rows: Row, target: Target, lengths: Lengths) -> Trace:
        """One that serves these lengths, for arguments like each of `rows`."""
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
        feeds = dict(sorted(jax.eval_shape(partial(self.feeds, form), row).items()))
        known, options = self.settings(form.width), self.module.options
        graph = replace(self.graph, inputs=(*feeds, *known, SIZES, GUARDS_PASSED))
        graph = replace(graph, outputs=(*graph.outputs, GUARDS_PASSED))
        stage = replace(Planner(graph, self.module.constants).uncut(frozenset(known)), graph=graph)
        padder = Padder(self._bucket(form, feeds, known), lengths)

        def check(values: Mapping[str, Any]) -> None:
            self.check(values, values[graph.outputs[0]])

        trace = trace_stage(
            self.module,
            stage,
            known | {name: self.module.constants[name] for name in graph.captures},
            feeds | {SIZES: np.zeros(_ROOM, np.int32)},
            target.context(options, stage.deciding),
            partial(padder.interpret, check=check),
        )
        assert padder.formulas is not None
        if padder.formulas.used > _ROOM:
            raise NoRule("needs large tables for each length")
        return replace(trace, formulas=replace(padder.formulas, room=padder.formulas.used))

    def result(
        self, trace: Trace, form: Form, weights: list[jax.Array], words: jax.Array, row: Row
    ) -> Result:
        """`words` are the true sizes, as the trace's formulas give them."""
        feeds = (x for _, x in sorted(self.feeds(form, row).items()))
        computed = trace.function(weights, *feeds, resized(words, _ROOM, 0))
        outputs = {**trace.known, **dict(zip(trace.computed, computed, strict=True))}
        return self.finished(
            form, row, outputs[self.graph.outputs[0]], outputs, outputs[GUARDS_PASSED]
        )

    def finished(
        self, form: Form, row: Row, logits: Any, outputs: Mapping[str, Any], sound: Any
    ) -> Result:
        """From the graph's outputs, which may have any room."""
        ids = row.tokens[IDS]
        logits = jnp.asarray(logits[0], dtypes.accumulator(logits.dtype))
        is_token = (ids >= 0) & (ids < logits.shape[-1])
        if EMBEDDINGS in row.tokens:  # a placeholder is beyond the vocabulary, but has an embedding
            is_token |= (ids >= 0) & ~jnp.isnan(row.tokens[EMBEDDINGS]).any(-1)
        sound &= (is_token | (jnp.arange(len(ids), dtype=np.int32) >= row.new)).all()
        if self.kind == "scores":
            scores = jax.nn.log_softmax(resized(logits, len(ids), 0)[:-1])
            values = jnp.take_along_axis(scores, ids[1:, None], 1, mode="fill", fill_value=0)
            values = values[:, 0]
        else:
            values = logits if logits.ndim == 1 else logits[-1]
        slots = {}
        for name, slot in self._slots.items():
            x = jnp.asarray(outputs[slot.present][0])
            if slot.kind == "growing":
                x = resized(x, slot.rows(form.capacity), slot.axis - 1)
            elif slot.kind == "cross" and form.pads_source:
                x = resized(x, self._source(row.context, 0), slot.axis - 1)
            slots[name] = x
        return Result(
            jnp.where(sound, values, np.nan),
            slots,
            jnp.asarray(sound),
            np.zeros((logits.shape[-1], 0), bool),
        )

    def check(self, values: Mapping[str, Any], logits: Any) -> None:
        """Of the true shapes of the inputs and outputs, which may be formulas."""
        new = values[IDS if IDS in values else EMBEDDINGS].shape[1]
        with _or_else("its logits are neither (batch, length, vocabulary) nor (batch, vocabulary)"):
            require(logits.ndim in (2, 3))
            same(logits.shape[0], self.interface.copies)
        if self.kind == "scores":
            with _or_else("it gives only the last token's logits, which log_probs cannot use"):
                same_shape(logits.shape[1:-1], [new])
        for name, slot in self._slots.items():
            past, present = values[name].shape, values[slot.present].shape
            if slot.kind == "growing":
                with _or_else(f"its output {slot.present!r} does not gain a row for each token"):
                    same(present[slot.axis], slot.rows(past[slot.axis] + new))
            elif slot.kind == "fixed" and 0 not in past:
                with _or_else(f"its output {slot.present!r} does not have the shape of {name!r}"):
                    same_shape(present, past)
            elif slot.kind == "cross" and (source := self._source(values, 1)) is not None:
                with _or_else(f"its output {slot.present!r} is not as long as the encoder's"):
                    same(present[slot.axis], source)

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        slots = self.interface.slots.items()
        return {name: slot for name, slot in slots if slot.present in self.graph.outputs}

    def _source(self, values: Mapping[str, Any], batch_axes: int) -> Any:
        """The length of the encoder's input among these values, or None."""
        names = (name for name in self.interface.others if self.interface.source_axis(name))
        return next((values[name].shape[batch_axes] for name in names), None)

    def _bucket(
        self, form: Form, feeds: Mapping[str, Any], known: Mapping[str, Any]
    ) -> PaddedInputs:
        interface, has_past = self.interface, self.kind == "more"
        axes: dict[str, tuple[Varies, ...]] = {}
        for name, x in feeds.items():
            sizes: list[Varies] = [None] * x.ndim
            slot = interface.slots.get(name)
            if name in (IDS, EMBEDDINGS, *POSITIONS):
                sizes[-1 if name in POSITIONS else 1] = _NEW
            elif name == MASK:
                sizes[1] = (_NEW, _PAST)
            elif slot and slot.kind == "growing" and has_past:
                sizes[slot.axis] = (_PAST,) if slot.keeps_all else Clipped(_PAST)
            elif (axis := interface.source_axis(name)) and (has_past or not slot):
                sizes[axis] = _SOURCE if form.pads_source else None
            axes[name] = tuple(sizes)
        items = dict.fromkeys(known.keys() & KEPT if self.kind == "scores" else (), (_NEW,))
        least = 1 if form.is_ragged else form.width
        capacities = form.width, max(form.capacity - least, 1), self._source(feeds, 1) or 1
        held = {_NEW: not form.is_ragged, _PAST: not has_past, _SOURCE: not form.pads_source}
        buffers = views_of(self.graph, graphs.buffers(self.graph, interface)) if has_past else {}
        return PaddedInputs(capacities, axes, items, frozenset(x for x in held if held[x]), buffers)


@contextmanager
def _or_else(problem: str) -> Any:
    try:
        yield
    except ValueError:
        refuse(problem)
