"""Writing a model back to ONNX with new weights."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import numpy_helper

from onnx2jax import dtypes, files
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError, LoadError
from onnx2jax.graph import formats, protos, tensors, text_forms
from onnx2jax.graph.loading import ModelFile
from onnx2jax.graph.selection import select_in_proto

_PROTOBUF_LIMIT = formats.MOST_BYTES - 2**20
_TEXT_GROWTH = 8  # at most, in characters for each byte of a tensor
_INLINE_BYTES = 1024  # shape inference cannot read external tensors, and reads only small ones
_ALIGNMENT = 4096  # so that readers can map each tensor


def save(
    file: ModelFile,
    params: Mapping[str, Any],
    outputs: Iterable[str] | None,
    path: str | os.PathLike[str],
    external_data: bool | None,
) -> None:
    """Write `file` with `params` replaced and, if they were chosen, with other `outputs`."""
    target = Path(path).expanduser()
    proto = onnx.ModelProto.FromString(file.contents.skeleton)
    arrays, form = file.contents.arrays, text_forms.of_suffix(target.suffix)
    replaced = _replacements(file, params)
    size = len(file.contents.skeleton) + sum(array.nbytes for array in arrays)
    fits = size * (_TEXT_GROWTH if form else 1) <= _PROTOBUF_LIMIT
    if not fits and external_data is False:
        raise InputError(f"{size:,} bytes do not fit in one ONNX file. Allow external_data.")

    def fill(data: BinaryIO | None, location: str) -> None:
        for tensor in protos.tensors(proto):
            original = tensors.attached(tensor, arrays)
            array = np.asarray(replaced.get(id(original), original), original.dtype)
            _store(tensor, array, data, location)

    # The data goes to a new file, so the old model stays whole until the new one replaces it.
    outdated, location = _own_data_files(target), _free_name(target)
    try:
        if external_data or not fits:
            with files.replacing(target.with_name(location)) as data:
                fill(data, location)
        else:
            fill(None, "")
        if outputs is not None:
            select_in_proto(proto, list(outputs))
        with files.replacing(target) as stream:
            stream.write(
                form.written(proto, repr(str(target))) if form else proto.SerializeToString()
            )
    except BaseException:
        if (written := target.with_name(location)).exists():
            written.unlink()
        raise
    for old in outdated:
        old.unlink(missing_ok=True)


def _replacements(file: ModelFile, params: Mapping[str, Any]) -> dict[int, Any]:
    """The new values, by the identity of the file's arrays that they stand in for."""
    stored = set(map(id, file.contents.arrays))
    for name, value in params.items():
        if id(old := file.constants[name]) not in stored and not np.array_equal(old, value):
            raise InputError(
                f"param {name!r} cannot be saved, because the file passes it to a function as a "
                "list of floats. Leave it as it is, or inline the functions with onnx.inliner."
            )
    return {id(file.constants[name]): value for name, value in params.items()}


def _store(tensor: onnx.TensorProto, array: NDArray, data: BinaryIO | None, location: str) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if array.dtype == dtypes.STRING:
        tensor.string_data.extend(numpy_helper.from_array(array).string_data)
    elif data is None or array.nbytes < _INLINE_BYTES:
        tensor.raw_data = bytes(_raw(array))
    else:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        entries = {
            "location": location,
            "offset": data.tell(),
            "length": data.write(_raw(array)),
        }
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))


def _raw(array: NDArray) -> memoryview:
    """Without a copy where possible, since one tensor may be larger than any proto."""
    if dtypes.bits(array.dtype) < 8:
        return memoryview(numpy_helper.from_array(array).raw_data)
    return array.ravel().view(np.uint8).data


def _free_name(target: Path) -> str:
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(name for name in names if not os.path.lexists(target.parent / name))


def _own_data_files(target: Path) -> list[Path]:
    """The data files that are named after the model about to be replaced, and that it uses."""
    pattern = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data")
    try:
        found = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
        if not found or target.is_symlink():
            return []
        old = formats.parse(target.read_bytes(), target.name)
    except (OSError, LoadError):
        return []
    entries = (entry for tensor in protos.tensors(old) for entry in tensor.external_data)
    used = {entry.value for entry in entries if entry.key == "location"}
    return [path for path in found if path.name in used]
