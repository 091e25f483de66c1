"""Joining, splitting, matching and normalising strings."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import lowering
from onnx2jax.ops.attributes import choose
from onnx2jax.ops.ml.prepared import Prepared, prepared
from onnx2jax.ops.text.regex import compile_re2


@lowering("StringConcat", since=20, folds=True, host=True, static=("x", "y"))
def string_concat(x: NDArray, y: NDArray) -> NDArray:
    return np.asarray(x + y, object)


@lowering("StringSplit", since=20, folds=True, host=True, static=("x",))
def string_split(x: NDArray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[NDArray, NDArray]:
    def split(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        return text.strip(" ").split(None, maxsplit)

    rows = [split(text) for text in x.flat]
    return padded(rows, x.shape, ""), np.array([*map(len, rows)], np.int64).reshape(x.shape)


def padded(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> NDArray:
    """The rows along a new last axis."""
    width = max(map(len, rows), default=0)
    table = np.array([row + [filler] * (width - len(row)) for row in rows], object)
    return table.reshape(*shape, width)


@prepared("RegexFullMatch", since=20)
def regex_full_match(*, pattern: str = "") -> Prepared:
    matches = compile_re2(pattern).pattern.fullmatch
    return lambda x: np.array([bool(matches(text)) for text in x.flat], bool).reshape(x.shape)


@prepared("StringNormalizer", since=10)
def string_normalizer(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: Sequence[str] = (),
) -> Prepared:
    lower, upper = _recaser(str.lower, locale, "Iı"), _recaser(str.upper, locale, "iİ")  # noqa: RUF001
    actions: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": lower, "UPPER": upper}
    change = choose("case_change_action", case_change_action, actions)
    key = actions["NONE" if is_case_sensitive else "LOWER"]
    stopped = set(map(key, stopwords))

    def normalize(x: NDArray) -> NDArray:
        if x.shape[:-1] not in ((), (1,)) or x.ndim == 0:
            raise ValueError("its input must have the shape [C] or [1, C]")
        kept = [change(text) for text in x.flat if not stopped or key(text) not in stopped]
        return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

    return normalize


def _recaser(change: Callable[[str], str], locale: str, turkish: str) -> Callable[[str], str]:
    """Each character changes alone and stays one character, as in C: ß does not become SS."""
    special = {"İ": change("i") if change is str.lower else "İ"}
    if re.match(r"(tr|az)([-_.]|$)", locale):
        special[turkish[0]] = turkish[1]

    def one(character: str) -> str:
        changed = special.get(character) or change(character)
        keep = len(changed) > 1 or (locale in ("C", "POSIX") and not character.isascii())
        return character if keep else changed

    simple = len(special) == 1
    return lambda text: change(text) if simple and text.isascii() else "".join(map(one, text))
