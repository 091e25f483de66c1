"""Reading prompts and token ids from the forms in which users give them."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError


@dataclass(frozen=True)
class Prompts:
    #: Each prompt without padding.
    rows: list[NDArray]
    #: The prompts as the result starts: (batch, length), or (length,) for a single flat one.
    shown: NDArray

    @staticmethod
    def of(input_ids: Any, attention_mask: Any, pad_token: int) -> "Prompts":
        if attention_mask is None and _is_nested(input_ids):
            rows = [token_ids("each prompt", row, ranks=(1,)) for row in input_ids]
            width = max(map(len, rows))
            padded = [np.pad(row, (width - len(row), 0), constant_values=pad_token) for row in rows]
            return Prompts(rows, np.stack(padded))
        ids = _integers("input_ids", input_ids, (1, 2))
        mask = np.ones(ids.shape) if attention_mask is None else _mask(attention_mask, ids.shape)
        pairs = zip(np.atleast_2d(ids), np.atleast_2d(mask), strict=True)
        return Prompts([token_ids("input_ids", row[kept != 0], (1,)) for row, kept in pairs], ids)

    def __post_init__(self) -> None:
        if not self.rows or not all(map(len, self.rows)):
            raise InputError("a prompt is empty. Give each at least a token that starts a text.")


def token_ids(name: str, value: Any, ranks: tuple[int, ...]) -> NDArray:
    ids = _integers(name, value, ranks)
    if (outside := (ids < 0) | (ids > np.iinfo(np.int32).max)).any():
        raise InputError(f"{name} must hold token ids, but it holds {ids[outside].flat[0]}.")
    return ids


def _is_nested(value: Any) -> bool:
    rows = (list, tuple, np.ndarray, jax.Array)
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(row, rows) and getattr(row, "ndim", 1) for row in value)


def _integers(name: str, value: Any, ranks: tuple[int, ...]) -> NDArray:
    array = _array(name, value)
    if (array.size and array.dtype.kind not in "iu") or array.ndim not in ranks:
        found = "text" if array.dtype.kind == "U" else f"{array.dtype}{list(array.shape)}"
        raise InputError(
            f"{name} must be integers of rank {' or '.join(map(str, ranks))}, as a tokenizer "
            f"gives them, but it is {found}."
        )
    return array.astype(np.int64)


def _mask(value: Any, shape: tuple[int, ...]) -> NDArray:
    mask = _array("attention_mask", value)
    if mask.shape != shape or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"attention_mask must be zeros and ones in the shape of input_ids, {shape}, but it is "
            f"{mask.dtype}{list(mask.shape)}."
        )
    return mask


def _array(name: str, value: Any) -> NDArray:
    try:
        return np.asarray(sorted(value) if isinstance(value, set | frozenset) else value)
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            f"{name} is traced. Call generate outside jax.jit: it compiles its own steps."
        ) from error
    except ValueError as error:
        raise InputError(f"{name} must be an array, with rows of one length: {error}") from error
