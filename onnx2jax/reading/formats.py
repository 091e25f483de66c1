"""From bytes to a `ModelProto`, or to the reason why not. The content decides the form."""

import json
import re

import onnx
from google.protobuf.message import DecodeError

from onnx2jax.errors import LoadError
from onnx2jax.reading import file_types, text_forms
from onnx2jax.support.text import printable

#: The most bytes that protobuf reads or writes as one message.
MOST_BYTES = 2**31 - 1

_TOO_DEEP = re.compile("(?i)recursion depth|MaxDepth|too deep")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def parse(data: bytes, label: str, size: int | None = None) -> onnx.ModelProto:
    """`size` is that of the file, if `data` is only part of it."""
    encoding = json.detect_encoding(data)
    if _CONTROL.search(data[:80].decode(encoding, "replace")):
        return _parse_binary(data, label, size or len(data))
    refuse_other_file_type(data, label)
    return _parse_text(data, encoding, label)


def refuse_other_file_type(data: bytes, label: str) -> None:
    if kind := file_types.identify(data):
        raise LoadError(f"{label} is {kind}.")


def too_deep(label: str) -> LoadError:
    return LoadError(
        f"{label} nests subgraphs deeper than protobuf reads, which is about 32 levels. No limit "
        "changes that. Export the model with less nesting."
    )


def _parse_binary(data: bytes, label: str, size: int) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph"):
            return proto
    except DecodeError as error:
        if _TOO_DEEP.search(str(error)):
            raise too_deep(label) from error
    refuse_other_file_type(data, label)
    if data.startswith(b"\x08"):  # the IR version comes first
        raise LoadError(
            f"{label} starts as an ONNX model, but is cut short or damaged. It has {size:,} "
            "bytes. Download, copy or export it again."
        )
    raise LoadError(
        f"{label} is not an ONNX model. If it holds a model's external data, load the .onnx file "
        "beside it. Otherwise download or export the model again."
    )


def _parse_text(data: bytes, encoding: str, label: str) -> onnx.ModelProto:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise LoadError(
            f"{label} is neither a binary ONNX model nor Unicode text: {error}. If it is a model "
            "in a text form, save it as UTF-8."
        ) from error
    form = text_forms.of_content(text)
    if form is None:
        raise LoadError(
            f"{label} is text, but not an ONNX model. It starts with {text[:80]!r}. Download or "
            "export the model again."
        )
    try:
        return form.parse(text)
    except Exception as error:  # the parsers' failures share no base class
        if _TOO_DEEP.search(str(error)):
            raise too_deep(label) from error
        raise LoadError(
            f"{label} is not valid {form.name}: {_reason(error)}. Correct it, or export the model "
            "again."
        ) from error


def _reason(error: Exception) -> str:
    """The parsers quote the whole line, which may hold a million weights."""
    message = error.args[0] if error.args else ""
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(error)
    text = " ".join(text.partition("Available Fields")[0].split()).rstrip(".")
    return printable(text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}")
