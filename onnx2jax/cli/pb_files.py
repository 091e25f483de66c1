"""The `input_0.pb` files of the `test_data_set` folders that come with ONNX models."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.reading.loading import ModelFile

_NUMBERED = re.compile(r"input_(\d+)\.pb")


def value_files(folder: str) -> list[str]:
    paths = Path(os.path.expanduser(folder)).glob("input_*.pb")
    found = [(int(match[1]), str(x)) for x in paths if (match := _NUMBERED.fullmatch(x.name))]
    if not found:
        raise InputError(
            f"the folder {folder!r} has no input_0.pb. Name a test_data_set folder, or a file."
        )
    return [path for _, path in sorted(found)]


def read_value(path: str, name: str, file: ModelFile, given: Collection[str]) -> tuple[str, Any]:
    """The input that the file is for, and its value."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror}.") from error
    specs = {spec.name: spec for spec in file.inputs}
    name = name or _own_name(data, specs) or _name_by_place(path, file, given)
    try:
        return name, _parsed(data, specs.get(name))
    except Exception as error:  # protobuf's and ONNX's failures share no base class
        raise InputError(
            f"{path!r} holds no ONNX value for input {name!r}, or is cut short. Write it with "
            f"onnx.save_tensor. {error}"
        ) from error


def _own_name(data: bytes, specs: dict[str, ValueSpec]) -> str | None:
    """The name inside the file, if the model knows it. Published test data often has others."""
    for name, spec in specs.items():
        with suppress(DecodeError):
            if name.encode() in data and _form(spec)[0].FromString(data).name == name:
                return name
    return None


def _name_by_place(path: str, file: ModelFile, given: Collection[str]) -> str:
    inputs: Sequence[str] = file.graph.inputs
    if match := _NUMBERED.fullmatch(Path(path).name):
        candidates = inputs[int(match[1]) :]
    elif Path(path).stem in inputs:
        return Path(path).stem
    else:
        candidates = [name for name in inputs if name not in given]
    if not candidates:
        raise InputError(f"the model has no input left for {path!r}. It takes {list(inputs)}.")
    return candidates[0]


def _form(spec: ValueSpec | None) -> tuple[Any, Any]:
    """Nothing in a file says which message it holds."""
    if spec and spec.optional:
        return onnx.OptionalProto, numpy_helper.to_optional
    if spec and spec.kind == "sequence":
        return onnx.SequenceProto, numpy_helper.to_list
    if spec and spec.kind == "map":
        return onnx.MapProto, numpy_helper.to_dict
    return onnx.TensorProto, numpy_helper.to_array


def _parsed(data: bytes, spec: ValueSpec | None) -> Any:
    message, convert = _form(spec)
    proto = message.FromString(data)
    if not data or getattr(proto, "external_data", None):
        raise ValueError("It is empty, or keeps its data in another file.")
    return convert(proto)
