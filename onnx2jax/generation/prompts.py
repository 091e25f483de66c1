"""Reading prompts and token ids from the forms in which users give them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError


@dataclass(frozen=True)
class Prompts:
    """The arrays are NumPy's unless they are traced."""

    #: (batch, length), as they were given. Prompts of unequal lengths are padded on the left.
    given: Any
    #: Which of those are tokens. None if all are.
    mask: Any
    #: Whether a single prompt was given without a batch axis.
    is_flat: bool = False

    @staticmethod
    def of(input_ids: Any, attention_mask: Any, pad_token: int = 0) -> "Prompts":
        if attention_mask is None and _is_nested(input_ids):
            rows = [integers("each prompt", row, ranks=(1,)) for row in input_ids]
            width, xp = max(map(len, rows)), arrays_for(rows)
            margins = [width - len(row) for row in rows]
            pairs = zip(rows, margins, strict=True)
            ids = xp.stack([xp.pad(row, (n, 0), constant_values=pad_token) for row, n in pairs])
            mask: Any = np.arange(width) >= np.array(margins)[:, None]
        else:
            ids = integers("input_ids", input_ids, (1, 2))
            mask = None if attention_mask is None else _mask(attention_mask, ids.shape)
        if ids.size == 0 or (isinstance(mask, np.ndarray) and not mask.any(-1).all()):
            raise InputError("a prompt is empty. Give each at least a token that starts a text.")
        if isinstance(mask, np.ndarray) and mask.all():
            mask = None
        if not is_traced((ids, mask)):
            token_ids("input_ids", ids if mask is None else ids[mask], (1, 2))
        shape = (-1, ids.shape[-1])
        return Prompts(
            ids.reshape(shape), None if mask is None else mask.reshape(shape), ids.ndim == 1
        )

    @property
    def lengths(self) -> Any:
        if self.mask is None:
            return np.full(len(self.given), self.given.shape[1], np.int32)
        return self.mask.sum(1, dtype=np.int32)

    @property
    def ids(self) -> Any:
        """With each prompt's tokens first, and then zeros."""
        xp = arrays_for((self.given, self.mask))
        ids = self.given if self.mask is None else xp.where(self.mask, self.given, 0)
        return self.to_the_left(ids).astype(np.int32)

    def to_the_left(self, x: Any) -> Any:
        """An array with an item for each place of `given`, in the order of `ids`."""
        if self.mask is None:
            return x
        order = arrays_for(self.mask).argsort(~self.mask, axis=1, stable=True)
        return arrays_for((x, order)).take_along_axis(
            x, order.reshape(*order.shape, *[1] * (x.ndim - 2)), 1
        )

    def in_their_places(self, scores: Any) -> Any:
        """From one for each of `ids` after the first, one for each place after the first."""
        if self.mask is None:
            return scores
        xp = arrays_for((scores, self.mask))
        before = xp.cumsum(self.mask, 1)[:, :-1]
        taken = xp.take_along_axis(scores, xp.maximum(before - 1, 0), 1)
        return xp.where(self.mask[:, 1:] & (before > 0), taken, 0)


def is_traced(values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))


def arrays_for(values: Any) -> Any:
    """NumPy where it can be, since JAX would compile for each new length."""
    return jnp if is_traced(values) else np


def with_width(x: Any, width: int) -> Any:
    """Cut or padded along its second axis."""
    if x.shape[1] == width:
        return x
    x = arrays_for(x).asarray(x)[:, :width]
    return arrays_for(x).pad(x, [(0, 0), (0, width - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])


def token_ids(name: str, value: Any, ranks: tuple[int, ...]) -> Any:
    ids = integers(name, value, ranks)
    if not is_traced(ids) and (outside := (ids < 0) | (ids > np.iinfo(np.int32).max)).any():
        raise InputError(f"{name} must hold token ids, but it holds {ids[outside].flat[0]}.")
    return ids


def integers(name: str, value: Any, ranks: tuple[int, ...]) -> Any:
    array = _array(name, value)
    if (array.size and array.dtype.kind not in "iu") or array.ndim not in ranks:
        found = "text" if array.dtype.kind == "U" else f"{array.dtype}{list(array.shape)}"
        raise InputError(
            f"{name} must be integers of rank {' or '.join(map(str, ranks))}, as a tokenizer "
            f"gives them, but it is {found}."
        )
    return array.astype(int if is_traced(array) else np.int64)


def _is_nested(value: Any) -> bool:
    rows = (list, tuple, np.ndarray, jax.Array)
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(row, rows) and getattr(row, "ndim", 1) for row in value)


def _mask(value: Any, shape: tuple[int, ...]) -> Any:
    mask = _array("attention_mask", value)
    if mask.shape != shape or not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
        raise InputError(
            f"attention_mask must be zeros and ones in the shape of input_ids, {shape}, but it is "
            f"{mask.dtype}{list(mask.shape)}."
        )
    return mask != 0


def _array(name: str, value: Any) -> Any:
    value = sorted(value) if isinstance(value, set | frozenset) else value
    try:
        return arrays_for(value).asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array, with rows of one length: {error}") from error
