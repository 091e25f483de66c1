"""Inputs and outputs as plain NumPy arrays: to summarise, and to save."""

import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError
from onnx2jax.support import files

_SHOWN = 6


def flattened(values: Mapping[str, Any]) -> dict[str, NDArray]:
    """A sequence's items are name.0, name.1 and so on, and maps are a table of their values."""
    arrays: dict[str, NDArray] = {}
    for name, array in _arrays(values):
        while name in arrays:  # another output is called name.0
            name += "_"
        arrays[name] = array
    return arrays


def _arrays(values: Mapping[str, Any]) -> Iterator[tuple[str, NDArray]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield name, np.array(list(value.values()))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield name, np.array([list(row.values()) for row in value], np.float32)
        elif isinstance(value, list):
            yield from _arrays({f"{name}.{index}": item for index, item in enumerate(value)})
        elif value is not None:
            yield name, np.asarray(value)


def dtype_name(dtype: dtypes.DType) -> str:
    return "string" if dtype.kind in "OU" else dtype.name


def summaries(arrays: Mapping[str, NDArray]) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": dtype_name(x.dtype), "shape": x.shape, "first_values": _first(x)}
        for name, x in arrays.items()
    }


def line(name: str, array: NDArray) -> str:
    shown = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in _first(array)]
    values = ", ".join(shown + ["..."] * (array.size > _SHOWN))
    return f"{name}: {dtype_name(array.dtype)}{list(array.shape)} [{values}]"


def _first(array: NDArray) -> list[Any]:
    return list(array.flat[:_SHOWN].tolist())


def save(arrays: Mapping[str, NDArray], path: str) -> None:
    single = path.lower().endswith(".npy")
    if single and len(arrays) != 1:
        raise InputError(f"a .npy file holds one array, but there are {len(arrays)}. Use .npz.")
    with files.replacing(path) as file:
        if single:
            np.save(file, _storable(*arrays.values()))
            return
        # numpy.savez takes names as keywords, so it refuses an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _storable(array))


def _storable(array: NDArray) -> NDArray:
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    # NumPy's format has no bfloat16, float8 or int4. float32 holds each of them exactly.
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
