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
from onnx2jax.errors import InputError
from onnx2jax.graph import protos, tensors
from onnx2jax.graph.loading import ModelFile

_PROTOBUF_LIMIT = 2**31 - 2**20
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
    replaced = {id(file.constants[name]): value for name, value in params.items()}
    arrays = file.contents.arrays
    size = len(file.contents.skeleton) + sum(array.nbytes for array in arrays)
    if size > _PROTOBUF_LIMIT and external_data is False:
        raise InputError(f"{size} bytes do not fit in one ONNX file. Allow external_data.")

    def fill(data: BinaryIO | None, location: str) -> None:
        for tensor in protos.tensors(proto):
            original = tensors.attached(tensor, arrays)
            array = np.asarray(replaced.get(id(original), original), original.dtype)
            _store(tensor, array, data, location)

    # The data goes to a new file, so the old model stays whole until the new one replaces it.
    outdated, location = _own_data_files(target), _free_name(target)
    try:
        if external_data or size > _PROTOBUF_LIMIT:
            with files.replacing(target.with_name(location)) as data:
                fill(data, location)
        else:
            fill(None, "")
        if outputs is not None:
            _select(proto, list(outputs))
        with files.replacing(target) as stream:
            stream.write(proto.SerializeToString())
    except BaseException:
        if (written := target.with_name(location)).exists():
            written.unlink()
        raise
    for old in outdated:
        old.unlink(missing_ok=True)


def _store(tensor: onnx.TensorProto, array: NDArray, data: BinaryIO | None, location: str) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    encoded = numpy_helper.from_array(array)
    if array.dtype == dtypes.STRING:
        tensor.string_data.extend(encoded.string_data)
    elif data is None or array.nbytes < _INLINE_BYTES:
        tensor.raw_data = encoded.raw_data
    else:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        entries = {
            "location": location,
            "offset": data.tell(),
            "length": data.write(encoded.raw_data),
        }
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))


def _free_name(target: Path) -> str:
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(name for name in names if not os.path.lexists(target.parent / name))


def _own_data_files(target: Path) -> list[Path]:
    """The data files that are named after the model about to be replaced, and that it uses."""
    pattern = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data")
    try:
        found = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
        old = target.read_bytes() if found and not target.is_symlink() else b""
    except OSError:
        return []
    entry = onnx.StringStringEntryProto
    return [
        path for path in found if entry(key="location", value=path.name).SerializeToString() in old
    ]


def _select(proto: onnx.ModelProto, names: list[str]) -> None:
    """Give the main graph these outputs, and drop what they do not need."""
    graph = proto.graph
    inferred = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value for value in (*inferred.value_info, *graph.input, *graph.output)}
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    for output in outputs:
        output.MergeFrom(types.get(output.name, onnx.ValueInfoProto()))
    graph.ClearField("output")
    graph.output.extend(outputs)
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending.extend(_reads(producers[name]) if name in producers else ())
    fields: list[Any] = [graph.node, graph.initializer, graph.input, graph.value_info]
    for field in fields:
        for index, item in reversed(list(enumerate(field))):
            if needed.isdisjoint(item.output if isinstance(item, onnx.NodeProto) else [item.name]):
                del field[index]


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)
