"""A model's two decoding steps, and the cache that passes between them."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from onnx2jax.api.model import Model, parts
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import OperatorError
from onnx2jax.generation import steps
from onnx2jax.generation.interface import Interface, refuse
from onnx2jax.kernels.padding import resized
from onnx2jax.runtime.runner import Runner

# Sizes are rounded up to a power of two, and to at least these, so that few programs serve all.
_LEAST_PROMPT, _LEAST_CAPACITY = 16, 64


class Decoder:
    """What all generation with one model shares. It serves any of the model's params."""

    def __init__(self, model: Model) -> None:
        self.interface = interface = Interface.of(model.inputs, model.outputs)
        runner = parts(model)[0].runner
        self.prompt = runner.derived(partial(steps.prompt_graph, interface))
        self.token = runner.derived(partial(steps.token_graph, interface))
        self.axes = tuple(slot.axis for slot in interface.slots)
        in_place = steps.fills_in_place(interface, self.token.module.graph)
        #: Whether the model is known to give a token the same position however it is padded.
        self.trusted = in_place or "position_ids" in interface.inputs


_DECODERS: WeakKeyDictionary[Runner, Decoder] = WeakKeyDictionary()


class Decoding:
    """A batch of sequences in progress. `logits` are those for each one's next token."""

    logits: jax.Array
    _lengths: NDArray
    _caches: list[jax.Array]

    def __init__(self, model: Model, prompts: Sequence[NDArray], new_tokens: int) -> None:
        structure, self._weights = parts(model)
        runner = structure.runner
        self._decoder = _DECODERS.get(runner) or _DECODERS.setdefault(runner, Decoder(model))
        self._decoder.interface.check_batch(len(prompts))
        longest = max(map(len, prompts))
        self._exact_width, self._exact_capacity = max(longest, 2), max(longest + new_tokens - 1, 2)
        self._width = _rounded(longest, _LEAST_PROMPT)
        self._capacity = _rounded(self._exact_capacity, _LEAST_CAPACITY)
        if not self._decoder.trusted:
            self._check_positions([prompt[:1] for prompt in prompts])
        self._start(prompts)

    def append(self, tokens: NDArray) -> None:
        """Add one token to each sequence."""
        self._lengths = self._lengths + 1
        try:
            self.logits, *rows = self._step(tokens)
        except OperatorError:  # a causal mask of fixed size may end before the rounded size does
            self._capacity = self._exact_capacity
            self._caches = _allocated(self._caches, self._capacity, self._decoder.axes)
            self.logits, *rows = self._step(tokens)
        # Donating the cache to the step itself makes XLA copy it.
        self._caches = _written(self._caches, rows, self._lengths - 1, self._decoder.axes)

    def _step(self, tokens: NDArray) -> list[jax.Array]:
        caches = {steps.cache_name(index): cache for index, cache in enumerate(self._caches)}
        return self._run(self._decoder.token, tokens[:, None], caches)

    def _start(self, prompts: Sequence[NDArray]) -> None:
        self._lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        try:
            self.logits, *rows = self._read(prompts)
        except OperatorError:  # as in `append`
            self._width = self._exact_width
            self.logits, *rows = self._read(prompts)
        self._caches = _allocated(rows, self._capacity, self._decoder.axes)

    def _read(self, prompts: Sequence[NDArray]) -> list[jax.Array]:
        tokens = np.stack([np.pad(row, (0, self._width - len(row)), "edge") for row in prompts])
        pasts = {
            slot.past.name: np.empty(slot.empty_shape(len(prompts)), slot.past.dtype)
            for slot in self._decoder.interface.slots
        }
        return self._run(self._decoder.prompt, tokens, pasts)

    def _run(self, runner: Runner, tokens: NDArray, caches: dict[str, Any]) -> list[jax.Array]:
        feeds = {steps.TOKENS: tokens.astype(np.int32), steps.LENGTHS: self._lengths, **caches}
        return list(runner.run(feeds, self._weights).values())

    def _check_positions(self, firsts: Sequence[NDArray]) -> None:
        """A token must get the same first-layer cache rows as a step as it gets in a prompt."""

        def second_rows() -> list[NDArray]:
            pairs = zip(self._caches[:2], self._decoder.axes, strict=False)
            return [np.take(np.asarray(cache, np.float32), 1, axis) for cache, axis in pairs]

        self._start([np.tile(first, 2) for first in firsts])
        wanted = second_rows()
        self._start(firsts)
        self.append(np.concatenate(firsts))
        for got, want in zip(second_rows(), wanted, strict=True):
            # Dynamic quantisation moves the rows by a few percent.
            if not np.linalg.norm(got - want) <= 0.1 * np.linalg.norm(want):
                refuse("it lacks the input 'position_ids', and counts padding as positions")
        self._decoder.trusted = True


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


@partial(jax.jit, static_argnames=("capacity", "axes"))
def _allocated(rows: list[jax.Array], capacity: int, axes: tuple[int, ...]) -> list[jax.Array]:
    return [resized(x, capacity, axis) for x, axis in zip(rows, axes, strict=True)]


@partial(jax.jit, static_argnames="axes", donate_argnames="caches")
def _written(
    caches: list[jax.Array], rows: list[jax.Array], places: NDArray, axes: tuple[int, ...]
) -> list[jax.Array]:
    return [
        jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 1))(cache, row, places)
        for cache, row, axis in zip(caches, rows, axes, strict=True)
    ]
