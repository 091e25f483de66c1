"""A command's inputs: read from NumPy files, or else generated."""

import argparse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.graph.feeds import suggestion
from onnx2jax.graph.signature import ValueSpec


def gather_inputs(specs: Sequence[ValueSpec], args: argparse.Namespace) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    for argument in args.input:
        for name, array in _read(argument, specs, feeds).items():
            if name in feeds:
                raise InputError(f"input {name!r} was given twice. Pass it once.")
            feeds[name] = array
    sizes = _sizes(specs, feeds, dict(args.dim))
    rng = np.random.default_rng(args.seed)
    missing = (spec for spec in specs if spec.name not in feeds and not spec.optional)
    return feeds | {spec.name: _generate(spec, sizes, rng) for spec in missing}


def _read(
    argument: str, specs: Sequence[ValueSpec], given: Mapping[str, Any]
) -> dict[str, NDArray]:
    name, named, file = argument.partition("=")
    if not named or Path(argument).exists():
        name, file = "", argument
    try:
        with Path(file).expanduser().open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {file!r}: {error.strerror}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file!r} is not a .npy or .npz file of plain arrays. Write it with numpy.save or "
            "numpy.savez; text must have dtype str, not object."
        ) from error
    if isinstance(arrays, dict):
        if name and name not in arrays and len(arrays) != 1:
            raise InputError(f"{file!r} has no array {name!r}, only {list(arrays)}.")
        return {name: arrays.get(name, next(iter(arrays.values())))} if name else arrays
    free = [spec.name for spec in specs if spec.name not in given]
    if not name and not free:
        raise InputError(f"the model has no input left for {file!r}.")
    stem = Path(file).stem
    return {name or (stem if stem in free else free[0]): arrays}


def _sizes(
    specs: Sequence[ValueSpec], feeds: Mapping[str, NDArray], chosen: dict[str, int]
) -> dict[str, int]:
    """Sizes by symbol and by INPUT:AXIS: those of the files, and those the user chose."""
    known: dict[str, int | None] = {}
    for spec in specs:
        shape = feeds[spec.name].shape if spec.name in feeds else ()
        for axis, declared in enumerate(spec.shape or ()):
            if isinstance(declared, int):
                continue
            size = shape[axis] if axis < len(shape) else None
            for name in filter(None, (declared, f"{spec.name}:{axis}")):
                known[name] = size if known.get(name) is None else known[name]
    for name, size in chosen.items():
        if name not in known:
            raise InputError(
                f"unknown dimension {name!r}.{suggestion(name, known)} The dynamic dimensions "
                f"are {list(known)}."
            )
        if known[name] not in (None, size):
            raise InputError(
                f"--dim sets {name!r} to {size}, but in the files it is {known[name]}."
            )
    return {name: size for name, size in known.items() if size is not None} | chosen


def _generate(spec: ValueSpec, sizes: Mapping[str, int], rng: np.random.Generator) -> NDArray:
    if spec.kind != "tensor" or spec.shape is None or spec.dtype is None:
        raise InputError(f"cannot generate input {spec.name!r}, which is {spec}. Use --input.")
    shape = [
        declared
        if isinstance(declared, int)
        else sizes.get(f"{spec.name}:{axis}", sizes.get(declared or "", _default_size(spec, axis)))
        for axis, declared in enumerate(spec.shape)
    ]
    try:
        if spec.dtype == dtypes.STRING:
            return np.full(shape, "text", object)
        if dtypes.is_float(spec.dtype):
            return rng.random(shape, np.float32).astype(spec.dtype)
        return np.ones(shape, spec.dtype)  # valid as an id, a mask, a length or a count
    except (MemoryError, ValueError) as error:
        raise InputError(f"input {spec.name!r} of shape {shape} does not fit in memory.") from error


def _default_size(spec: ValueSpec, axis: int) -> int:
    """One example, long enough to survive a convolutional network's strides."""
    rank = len(spec.shape or ())
    declared = spec.shape[axis] if spec.shape else None
    if axis == 0 or "batch" in str(declared).lower():
        return 1
    return 224 if rank == 4 and spec.shape and 3 in spec.shape else 32
