"""Sequences, which are Python lists, and optionals, which are None when empty."""

import itertools

import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.ir import Graph
from onnx2jax.lowering import (
    Array,
    Context,
    Tensor,
    Value,
    dims,
    lowering,
    namespace,
    normalize_axis,
)
from onnx2jax.ops.tensor.slicing import cut


@lowering("SequenceEmpty", since=11, folds=True)
def empty(*, dtype: int = 1) -> list[Array]:
    return []


@lowering("SequenceConstruct", since=11, folds=True)
def construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@lowering("SequenceLength", since=11, folds=True, shape_only=("sequence",))
def length(sequence: list[Tensor]) -> NDArray:
    return np.array(len(sequence), np.int64)


@lowering("SequenceAt", since=11, folds=True, host=True, raw=("sequence",), static=("position",))
def at(sequence: list[Tensor], position: NDArray) -> Tensor:
    return sequence[_index(position, len(sequence), last=len(sequence) - 1)]


@lowering("SequenceInsert", since=11, folds=True, host=True, static=("position",))
def insert(sequence: list[Array], tensor: Array, position: NDArray | None = None) -> list[Array]:
    index = _index(position, len(sequence), last=len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@lowering("SequenceErase", since=11, folds=True, host=True, static=("position",))
def erase(sequence: list[Array], position: NDArray | None = None) -> list[Array]:
    index = _index(position, len(sequence), last=len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _index(position: NDArray | None, count: int, last: int) -> int:
    index = last if position is None else int(position.item())
    if not -count <= index <= last:
        raise IndexError(f"position {index} is outside a sequence of {count}")
    return index + count if index < 0 else index


@lowering("SplitToSequence", since=11, folds=True, host=True, static=("split",))
def split_to_sequence(
    data: Array, split: NDArray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if split is None or split.ndim == 0:
        if (each := 1 if split is None else split.item()) < 1:
            raise ValueError(f"the size of the parts must be positive, but it is {each}")
        bounds = [*range(0, size, each), size]
    elif split.sum() == size and (split >= 0).all():
        bounds = list(itertools.accumulate(dims(split), initial=0))
    else:
        raise ValueError(f"an axis of size {size} cannot make parts of sizes {dims(split)}")
    parts = [cut(data, axis, start, stop) for start, stop in itertools.pairwise(bounds)]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@lowering("ConcatFromSequence", since=11, folds=True)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    xp = namespace(sequence)
    return xp.stack(sequence, axis) if new_axis else xp.concatenate(sequence, axis)


@lowering("SequenceMap", since=17, raw=("sequence", "others"))
def sequence_map(
    ctx: Context, sequence: list[Tensor], *others: Value, body: Graph
) -> tuple[list[Array], ...]:
    columns = (x if isinstance(x, list) else [x] * len(sequence) for x in others)
    items = zip(sequence, *columns, strict=True)
    rows = [ctx.run(body, inputs, step=index) for index, inputs in enumerate(items)]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))


@lowering("Optional", since=15, folds=True, raw=("element",))
def optional(element: Value = None, *, type: object = None) -> Value:
    return element


@lowering("OptionalHasElement", since=15, folds=True, shape_only=("optional",))
def has_element(optional: Value = None) -> NDArray:
    return np.array(optional is not None)


@lowering("OptionalGetElement", since=15, folds=True, raw=("optional",))
def get_element(optional: Value) -> Value:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional
