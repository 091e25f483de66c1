"""Cutting the large initializers' bytes out of a binary model before protobuf parses it.

Protobuf would copy them once to parse them and again to hand them over, and JAX a third time.
"""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx

from onnx2jax.dtypes import aligned_copy

_LARGE = 1 << 16
_DELIMITED = 2  # the wire type of messages and bytes
_FIXED_SIZES = {1: 8, 5: 4}

_GRAPH = onnx.ModelProto.DESCRIPTOR.fields_by_name["graph"].number
_INITIALIZER = onnx.GraphProto.DESCRIPTOR.fields_by_name["initializer"].number
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number
_LOCATION = re.compile(b"\n\x08location\x12")  # an entry's key, and the tag of its value


class _Field(NamedTuple):
    number: int | None  # None unless it is delimited
    whole: memoryview
    payload: memoryview


def without_weights(model: bytes | memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The rest of the model, and copies of the `raw_data` cut from it, by initializer index."""
    if len(model) < _LARGE:
        return bytes(model), {}
    cut: dict[int, memoryview] = {}
    count = 0

    def slim_graph(graph: memoryview) -> Iterator[bytes | memoryview]:
        nonlocal count
        for field in _fields(graph):
            if field.number == _INITIALIZER and len(field.payload) >= _LARGE:
                yield from _delimited(_INITIALIZER, slim_tensor(field.payload))
            else:
                yield field.whole
            count += field.number == _INITIALIZER

    def slim_tensor(tensor: memoryview) -> Iterator[memoryview]:
        for field in _fields(tensor):
            if field.number == _RAW_DATA:
                cut[count] = field.payload  # as in protobuf, the last one counts
            else:
                yield field.whole

    parts: list[bytes | memoryview] = []
    try:
        for field in _fields(memoryview(model)):
            is_graph = field.number == _GRAPH
            parts += _delimited(_GRAPH, slim_graph(field.payload)) if is_graph else [field.whole]
    except (LookupError, ValueError):  # it is text, or protobuf will tell what is wrong
        cut.clear()
    rest = b"".join(parts) if cut else bytes(model)  # which does not copy a `bytes`
    return rest, {index: aligned_copy(np.frombuffer(x, np.uint8)).data for index, x in cut.items()}


def skipping_weights(
    file: BinaryIO, end: int, path: tuple[int, ...] = (_GRAPH, _INITIALIZER, _RAW_DATA)
) -> Iterator[bytes]:
    """A binary model's fields, without reading its initializers' bytes. It raises on other files.

    Unlike a mapping, this cannot crash the process if someone cuts the file short meanwhile.
    """
    while (start := file.tell()) < end:
        number, at, size = _header(memoryview(file.read(20)), 0)
        if (stop := start + at + size) > end:
            raise ValueError("a field is cut short")
        file.seek(start + at)
        if number != path[0]:
            yield file.read(size)
        elif path[1:]:
            yield from skipping_weights(file, stop, path[1:])
        file.seek(stop)


def locations(fields: Iterable[bytes]) -> Iterator[bytes]:
    """The value of each "location" entry, at any depth within these fields."""
    for field in fields:
        for match in _LOCATION.finditer(field):
            size, at = _varint(memoryview(field), match.end())
            yield field[at : at + size]


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        number, at, size = _header(message, start)
        if at + size > len(message):
            raise ValueError("a field is cut short")
        yield _Field(number, message[start : at + size], message[at : at + size])
        start = at + size


def _header(data: memoryview, start: int) -> tuple[int | None, int, int]:
    """The field's number if it is delimited, and its payload's start and size."""
    tag, at = _varint(data, start)
    number, kind = divmod(tag, 8)
    if number == 0:
        raise ValueError("a field has no number")
    if kind == _DELIMITED:
        size, at = _varint(data, at)
        return number, at, size
    return None, at, _varint(data, at)[1] - at if kind == 0 else _FIXED_SIZES[kind]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for count in range(10):
        byte = data[start + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a number is too long")


def _delimited(number: int, payload: Iterable[bytes | memoryview]) -> list[bytes | memoryview]:
    """The field in parts, since joining them would copy the tensors that are not cut."""
    parts = list(payload)
    head, size = [number * 8 + _DELIMITED], sum(map(len, parts))
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *parts]
