"""The convention that a decoder's inputs and outputs follow, and what is missing if they do not."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NoReturn

import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import InputError
from onnx2jax.ir import Graph, Module, ValueSpec
from onnx2jax.ir.shape_rules import integers
from onnx2jax.sizes.expressions import Dim, smaller
from onnx2jax.support.text import first_few

IDS, EMBEDDINGS, MASK = "input_ids", "inputs_embeds", "attention_mask"
POSITIONS = "position_ids", "cache_position"
BRANCH, KEPT = "use_cache_branch", ("num_logits_to_keep", "logits_to_keep")
_OURS = IDS, EMBEDDINGS, MASK, *POSITIONS, BRANCH, *KEPT
#: They have an item for each position of an encoder's input.
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache. The batch is on its first axis."""

    past: ValueSpec
    present: str
    #: One that is growing gains a row for each token, and a fixed one keeps its shape. A cross one
    #: has a row for each position of the encoder's input, and only the prompt computes it.
    kind: Literal["growing", "fixed", "cross"]
    #: The axis of the rows, unless it is fixed.
    axis: int
    #: Ahead of the prompt, less the batch. Sizes that the file leaves open are 0.
    first_shape: tuple[int, ...]
    #: The most rows that a growing one keeps, if the graph cuts it down to its last ones.
    window: int | None = None

    @property
    def keeps_all(self) -> bool:
        return self.kind == "growing" and self.window is None

    def rows(self, tokens: Dim) -> Dim:
        """How many a growing one has after so many tokens."""
        return tokens if self.window is None else smaller(tokens, self.window)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, ValueSpec]
    #: By the names of their inputs.
    slots: dict[str, Slot]

    @staticmethod
    def of(module: Module) -> "Interface":
        specs, required = module.signature.specs, {x.name for x in module.signature.required}
        # An input with a default keeps it, unless it is one that changes from step to step.
        inputs = {x: specs[x] for x in specs if x in required or x in _OURS or x.startswith("past")}
        results = {spec.name for spec in module.signature.outputs}
        presents = {name: _present(name, results) for name in inputs if name.startswith("past")}
        if problems := [*_problems(inputs, presents, results)]:
            refuse("; ".join(problems))
        rings = {
            name: node.attribute("local_window_size")
            for node in module.graph.walk()
            if node.op_type == "GroupQueryAttention" and node.attribute("sliding_window_cache")
            for name in node.inputs[3:5]
        }
        slots = {x: _slot(inputs[x], presents[x], rings.get(x), module) for x in presents}
        return Interface(inputs, slots)

    @cached_property
    def copies(self) -> int:
        """A model with a fixed batch gets that many copies of each sequence."""
        size = (self.inputs[IDS if IDS in self.inputs else EMBEDDINGS].shape or (None,))[0]
        return size if isinstance(size, int) else 1

    @cached_property
    def others(self) -> dict[str, ValueSpec]:
        """The inputs that the caller must give."""
        ours = {*_OURS, *self.slots}
        return {name: spec for name, spec in self.inputs.items() if name not in ours}

    def has_batch(self, name: str) -> bool:
        shape = self.inputs[name].shape
        is_open = shape and (not isinstance(shape[0], int) or shape[0] == self.copies)
        return bool(name in self.slots or shape is None or is_open)

    def source_axis(self, name: str) -> int | None:
        """The axis that runs over the encoder's positions, if the input has one."""
        if slot := self.slots.get(name):
            return slot.axis if slot.kind == "cross" else None
        return 1 if name in (ENCODED, ENCODER_MASK) else None

    def feeds(
        self, tokens: Mapping[str, Any], start: Any, total: int, held: Mapping[str, Any]
    ) -> dict[str, Any]:
        """For one sequence that has `start` tokens already. No argument has a batch axis.

        `tokens` has their ids and perhaps their embeddings, and `held` what a cache holds.
        """
        xp = np if isinstance(start, int) and isinstance(tokens[IDS], np.ndarray) else jnp
        positions = start + xp.arange(len(tokens[IDS]), dtype=np.int32)
        values = {**tokens, **held, MASK: xp.ones(total, np.int32)}
        for name, slot in self.slots.items():
            if name not in held:
                values[name] = xp.zeros(slot.first_shape, np.float32)
        feeds = {}
        for name, spec in self.inputs.items():
            if name in POSITIONS:  # there may be a set of them for each axis of a video
                sizes = (
                    n if isinstance(n, int) else self.copies for n in spec.shape or (None,) * 2
                )
                x = xp.broadcast_to(positions, (*[*sizes][:-1], len(positions)))
            elif name not in values:
                continue
            elif self.has_batch(name):
                x = xp.broadcast_to(values[name], (self.copies, *values[name].shape))
            else:
                x = values[name]
            feeds[name] = x.astype(dtypes.canonical(spec.dtype or x.dtype))
        return feeds

    def settings(self, *, is_first: bool, kept: int) -> dict[str, Any]:
        """The inputs that choose what the graph does. `kept` is how many logits are wanted."""
        values = {BRANCH: not is_first, **dict.fromkeys(KEPT, kept)}
        specs = (spec for name, spec in self.inputs.items() if name in values)
        return {x.name: np.full((1,) * len(x.shape or ()), values[x.name], x.dtype) for x in specs}


def refuse(problem: str) -> NoReturn:
    raise InputError(
        f"the model cannot generate: {problem}. Export a decoder with dynamic lengths that takes "
        "input_ids and past_key_values.*, and gives logits and present.*, as onnxruntime-genai's "
        "builder and Optimum's tasks with past do. Of an encoder-decoder model, load "
        "decoder_model_merged.onnx."
    )


def _present(past: str, results: set[str]) -> str:
    usual = "present" + past.removeprefix("past_key_values").removeprefix("past")
    other = "present" + past.removeprefix("past")
    return other if other in results else usual


def _problems(
    inputs: Mapping[str, ValueSpec], presents: Mapping[str, str], results: set[str]
) -> Iterator[str]:
    if IDS not in inputs and EMBEDDINGS not in inputs:
        yield f"it lacks the input {IDS!r}"
    if not presents:
        yield "it lacks inputs named 'past_key_values.*'"
    if absent := [name for name in ("logits", *presents.values()) if name not in results]:
        yield f"it lacks the output {first_few(absent, 3)}"
    for name in (IDS, EMBEDDINGS, MASK):
        shape = inputs[name].shape if name in inputs else None
        if shape and len(shape) != (rank := 3 if name == EMBEDDINGS else 2):
            yield f"its input {name!r} has {len(shape)} axes, and not {rank}"
        elif shape and isinstance(shape[1], int):
            yield f"its input {name!r} has the fixed length {shape[1]}"
    tokens = inputs.get(IDS) or inputs.get(EMBEDDINGS)
    batch = tokens.shape[0] if tokens and tokens.shape else None
    if odd := next((inputs[x] for x in presents if _is_not_batch(inputs[x], batch)), None):
        yield f"the first axis of its input {odd.name!r}, {odd}, is not just the batch"


def _is_not_batch(past: ValueSpec, batch: int | str | None) -> bool:
    """Older exports merge the heads into the first axis, or stack keys and values along it."""
    first = past.shape[0] if past.shape else None
    if isinstance(first, str):
        return first != batch and bool(re.search(r" x |\*", first))
    return first is not None and first != (batch if isinstance(batch, int) else 1)


def _slot(past: ValueSpec, present: str, ring: int | None, module: Module) -> Slot:
    """`ring` is the size of the window that an attention node keeps it at."""
    if not past.shape:
        refuse(f"its input {past.name!r} has no declared shape")
    sizes = [size if isinstance(size, int) else 0 for size in past.shape]
    open_axes = [axis for axis, size in enumerate(past.shape) if axis and not isinstance(size, int)]
    if ring and len(sizes) == 4:
        sizes[2], open_axes = sizes[2] or ring, []
    if not open_axes:
        return Slot(past, present, "fixed", 0, tuple(sizes[1:]))
    if len(open_axes) > 1 and 2 not in open_axes:
        refuse(f"it is not clear which axis of its input {past.name!r}, {past}, has the positions")
    axis = 2 if 2 in open_axes else open_axes[0]
    if ".encoder." in past.name or "_cross" in past.name:
        return Slot(past, present, "cross", axis, tuple(sizes[1:]))
    window = _window(module, present, (axis, axis - len(sizes)))
    return Slot(past, present, "growing", axis, tuple(sizes[1:]), window)


def _window(module: Module, present: str, axes: tuple[int, ...]) -> int | None:
    """How far from the end a Slice starts that gives the value. Each step checks the result."""
    node = module.graph.producers.get(origin(module.graph, present))
    while node and node.is_op("Slice"):  # exporters write one for each axis that is spelled out
        starts, along = integers(node, module, "starts", 1), integers(node, module, "axes", 3)
        for start, axis in zip(starts or (), along or (), strict=False):
            if axis in axes and start < 0:
                return -int(start)
        node = module.graph.producers.get(node.inputs[0])
    return None


def origin(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.is_op("Identity"):
        name = node.inputs[0]
    return name
