"""The inputs that the user gives: NumPy, JSON and .pb files, and values in arguments."""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx2jax import dtypes
from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.feeds import Signature, suggestion
from onnx2jax.reading.loading import ModelFile

_MOST_AXES = 64  # NumPy refuses more
_NUMBERED = re.compile(r"input_(\d+)\.pb")


def read_inputs(file: ModelFile, args: argparse.Namespace) -> dict[str, Any]:
    """Validated, and converted to the model's types."""
    given: dict[str, Any] = {}
    specs = {spec.name: spec for spec in file.inputs}
    for name, value in _named_values(file, args, given):
        if name not in specs:
            raise InputError(
                f"unknown input {name!r}.{suggestion(name, specs)} The model takes "
                f"{list(file.graph.inputs)}."
            )
        if name in given:
            raise InputError(f"input {name!r} was given twice. Pass it once.")
        if specs[name].dtype not in (None, dtypes.STRING) and isinstance(value, list):
            _require_numbers(name, value)
        given[name] = _with_map_keys(file, name, value) if isinstance(value, dict) else value
    return Signature(file.inputs, file.outputs, required=given).bind((), given)


def files_read(args: argparse.Namespace) -> list[str]:
    return [args.model, *(_split_input(argument)[1] for argument in args.input)]


def _split_input(argument: str) -> tuple[str, str]:
    """[NAME=]FILE as a name, which may be empty, and a path."""
    name, named, path = argument.partition("=")
    return (name, path) if named and not os.path.exists(argument) else ("", argument)


def _named_values(
    file: ModelFile, args: argparse.Namespace, given: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Files without a name come last, and take the inputs that `given` still lacks by then."""
    for name, text in args.value:
        yield name, _parse_json(text, f"the value for {name!r}")
    unnamed, maps = [], [spec.name for spec in file.inputs if spec.kind == "map"]
    for name, path in _files(args.input):
        if path.lower().endswith(".pb"):
            yield _read_pb(path, name, file, given)
            continue
        content = _read(path)
        if name:
            is_table = isinstance(content, dict) and name not in maps
            yield name, _member(content, name, path) if is_table else content
            continue
        named, items = _split(content, file, path)
        yield from named.items()
        if len(items) == 1 and not named and Path(path).stem in file.graph.inputs:
            yield Path(path).stem, items[0]
        else:
            unnamed += [(path, item) for item in items]
    for path, content in unnamed:
        if not (free := [name for name in file.graph.inputs if name not in given]):
            raise InputError(f"the model has no input left for {path!r}.")
        yield free[0], content


def _files(arguments: list[str]) -> Iterator[tuple[str, str]]:
    for name, path in map(_split_input, arguments):
        if not name and os.path.isdir(os.path.expanduser(path)):
            yield from (("", inner) for inner in _pb_files(path))
        else:
            yield name, path


def _split(content: Any, file: ModelFile, path: str) -> tuple[dict[str, Any], list[Any]]:
    """The values that have names, and in order those that do not."""
    if not isinstance(content, dict):
        return {}, [content]
    if not content:
        raise InputError(
            f"{path!r} gives no input. Put any of {list(file.graph.inputs)} in it, or leave it "
            "out to use made-up values."
        )
    named = dict(content)
    items: list[Any] = []
    inputs = {spec.name for spec in file.inputs}
    while (key := f"arr_{len(items)}") in named and key not in inputs:  # as numpy.savez has them
        items.append(named.pop(key))
    return named, items


def _member(content: Mapping[str, Any], name: str, path: str) -> Any:
    if name not in content and len(content) != 1:
        raise InputError(f"{path!r} has nothing called {name!r}, only {list(content)}.")
    return content[name] if name in content else next(iter(content.values()))


def _read(path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as stream:
            if path.lower().endswith(".json"):
                return _parse_json(stream.read(), repr(path))
            return _parse_numpy(stream, path)
    except (OSError, RuntimeError) as error:  # the second is for ~ and an unknown user
        raise InputError(f"cannot read {path!r}: {getattr(error, 'strerror', error)}.") from error


def _parse_numpy(stream: Any, path: str) -> Any:
    try:
        loaded = np.load(stream, allow_pickle=False)
        content = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        if isinstance(content, dict) and bytes in map(type, content.values()):
            raise ValueError("it is a zip of other files")
    except Exception as error:  # from NumPy, zipfile, zlib, or Python's tokenizer for the header
        raise InputError(
            f"{path!r} is not a .npy or .npz file of plain arrays, or is cut short. Write it with "
            "numpy.save or numpy.savez, with text as str and not object, or give .json or .pb."
        ) from error
    return content


def _parse_json(text: str | bytes, label: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1:
                raise ValueError(f"it has the key {key!r} twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{label} is not valid JSON: {error}. Write numbers, [lists] and text in double "
            "quotes, in UTF-8."
        ) from error


def _require_numbers(name: str, items: list[Any], place: tuple[int, ...] = ()) -> None:
    """NumPy would turn the whole list into text or objects, and so hide the culprit."""
    for index, item in enumerate(items):
        if isinstance(item, list) and len(place) < _MOST_AXES:
            _require_numbers(name, item, (*place, index))
        elif item is None or isinstance(item, str):
            raise InputError(
                f"input {name!r} must hold numbers, but at {[*place, index]} it has "
                f"{json.dumps(item)}. Write a number without quotes, or NaN for a missing one."
            )


def _with_map_keys(file: ModelFile, name: str, value: dict[str, Any]) -> dict[Any, Any]:
    """JSON's keys are always strings, but a map's may be integers."""
    inputs = file.contents.proto().graph.input
    declared = next(x.type for x in inputs if x.name == name)
    if not declared.HasField("map_type") or declared.map_type.key_type == onnx.TensorProto.STRING:
        return value
    try:
        return {int(key): item for key, item in value.items()}
    except ValueError as error:
        raise InputError(f"the keys of input {name!r} must be integers: {error}.") from error


def _pb_files(folder: str) -> list[str]:
    """Those of a `test_data_set` folder, as comes with many ONNX models."""
    paths = Path(os.path.expanduser(folder)).glob("input_*.pb")
    found = [(int(match[1]), str(x)) for x in paths if (match := _NUMBERED.fullmatch(x.name))]
    if not found:
        raise InputError(
            f"the folder {folder!r} has no input_0.pb. Name a test_data_set folder, or a file."
        )
    return [path for _, path in sorted(found)]


def _read_pb(path: str, name: str, file: ModelFile, given: Collection[str]) -> tuple[str, Any]:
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
