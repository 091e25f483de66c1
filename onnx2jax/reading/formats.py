"""From bytes to a `ModelProto`, or to the reason why not. The content decides the form."""

import json
import re

import onnx
from google.protobuf.message import DecodeError

from onnx2jax.errors import LoadError
from onnx2jax.reading import text_forms
from onnx2jax.support.text import printable

#: The most bytes that protobuf reads or writes as one message.
MOST_BYTES = 2**31 - 1

_TOO_DEEP = re.compile("(?i)recursion depth|MaxDepth|too deep")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
#: How many of a file's first bytes `identify` looks at.
HEAD = 4096

_TO_ONNX = "Export the model to ONNX"
_POINTER = rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)"
#: The files that people mistake for a model or for its data, by how they start.
_KINDS = {
    _POINTER: (
        "a Git LFS pointer, not the file that it points to. Run `git lfs pull`, or download the "
        "file itself"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype\s+html|!--|(html|head|body|meta|script|title)[\s>])": (
        "an HTML page, such as a login, preview or error page. Download the raw file; on "
        "huggingface.co its address has /resolve/ in place of /blob/"
    ),
    rb"(\xef\xbb\xbf)?\s*<(\?xml|Error>|net\s)": (
        "an XML document, such as a server's error or an OpenVINO model. Download the ONNX file"
    ),
    rb"PK\x03\x04.*?(data\.pkl|archive_format)|\x80\x02\x8a\x0al\xfc\x9cF": (
        "a PyTorch checkpoint (a zip archive or a pickle), which onnx2jax never opens. "
        f"{_TO_ONNX} with torch.onnx.export"
    ),
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it and load the .onnx file, if it has one",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "a compressed file or a tar archive. Unpack it and load the .onnx file"
    ),
    rb".{4}\x00{4}\{\s*\"": (
        f"a safetensors file, which holds weights but no graph. {_TO_ONNX}, with "
        "torch.onnx.export or optimum-cli"
    ),
    rb".{4}ORTM": (
        "in onnxruntime's own .ort format, which only it reads. Load the .onnx file that it was "
        "converted from"
    ),
    rb".{4}TFL3": f"a TensorFlow Lite model. {_TO_ONNX} with tf2onnx",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model. {_TO_ONNX} with tf2onnx",
    rb"GGUF": "a GGUF file, which holds weights but no graph. Load the model's ONNX export",
    rb"\x93NUMPY": "a NumPy array. Pass the path of the .onnx file",
    rb"\x80[\x02-\x05]": (
        f"a Python pickle, which onnx2jax never opens. {_TO_ONNX}, with skl2onnx or "
        "torch.onnx.export"
    ),
}


def parse(data: bytes, label: str, size: int | None = None) -> onnx.ModelProto:
    """`size` is that of the file, if `data` is only part of it."""
    encoding = json.detect_encoding(data)
    if _CONTROL.search(data[:80].decode(encoding, "replace")):
        return _parse_binary(data, label, size or len(data))
    refuse_other_file_type(data, label)
    return _parse_text(data, encoding, label)


def refuse_other_file_type(data: bytes, label: str) -> None:
    if kind := identify(data):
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


def identify(data: bytes) -> str | None:
    """What the data is and what to do, as the end of a sentence that starts "the file is".

    Ask only about data that has proved unusable: a model or its weights can start with anything.
    """
    if not data:
        return "empty. Download, copy or export it again"
    head = data[:HEAD]
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.S)), None)


def is_pointer(data: bytes) -> bool:
    return bool(re.match(_POINTER, data))
