"""ONNX's three text forms."""

import re
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from onnx2jax.errors import InputError


@dataclass(frozen=True)
class TextForm:
    name: str
    suffixes: tuple[str, ...]
    start: str  # a pattern for what comes after any comments
    parse: Callable[[str], onnx.ModelProto]
    write: Callable[[onnx.ModelProto], str]

    def written(self, proto: onnx.ModelProto, label: str) -> bytes:
        """The file's content, once it has been seen to read back as the same model."""
        try:
            text = self.write(proto)
            pairs = zip_longest(_items(proto), _items(self.parse(text)), fillvalue=("fields", None))
            if not (lost := next((before[0] for before, after in pairs if before != after), None)):
                return text.encode()
        except Exception:  # the printers' and parsers' failures share no base class
            lost = "names or values"
        raise InputError(
            f"cannot write {label}: {self.name} would not keep this model's {lost}. Save it under "
            "a name that ends in .onnx."
        )


ALL = (
    TextForm(
        "ONNX JSON",
        (".json", ".onnxjson"),
        r"\{",
        lambda text: json_format.Parse(text, onnx.ModelProto()),
        lambda proto: json_format.MessageToJson(proto, preserving_proto_field_name=True),
    ),
    TextForm(
        "ONNX text",
        (".onnxtxt", ".onnxtext"),
        r"<|\w+\s*\(",
        onnx.parser.parse_model,
        onnx.printer.to_text,
    ),
    TextForm(
        "ONNX textproto",
        (".textproto", ".txtpb", ".prototxt", ".pbtxt"),
        r"[a-z_]+\s*[:{<]",
        lambda text: text_format.Parse(text, onnx.ModelProto()),
        text_format.MessageToString,
    ),
)


def of_content(text: str) -> TextForm | None:
    return next((form for form in ALL if re.match(rf"(?:\s|#.*)*+(?:{form.start})", text)), None)


def of_suffix(suffix: str) -> TextForm | None:
    return next((form for form in ALL if suffix.lower() in form.suffixes), None)


def _items(message: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What a message says, whichever fields hold a tensor's data and whichever defaults are set."""
    if inline := isinstance(message, onnx.TensorProto) and not message.external_data:
        tensor = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(message))
        yield f"tensor {message.name!r}", tensor
    for field, value in message.ListFields():
        if inline and field.name.endswith("_data"):
            continue
        for item in value if isinstance(value, MutableSequence) else [value]:
            if isinstance(item, Message):
                yield f"{path}{field.name}", None
                yield from _items(item, f"{path}{field.name}.")
            elif item or item is not value:
                yield f"{path}{field.name}", repr(item)
