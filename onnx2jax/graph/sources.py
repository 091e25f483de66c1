"""Reading a `ModelProto` from wherever the user keeps it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnx2jax.errors import LoadError
from onnx2jax.graph import hub

Source: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto
)


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    label: str
    find_beside: Callable[[str], Path] | None = None

    def external_file(self, location: str) -> Path:
        """The file that a tensor names as its external data."""
        if self.find_beside is None:
            raise LoadError(
                f"{self.label} keeps weights in the file {location!r}, whose folder is unknown. "
                "Load the model by its path."
            )
        if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
            raise _outside_folder(self.label, location)
        return self.find_beside(location)


def read(source: Source) -> tuple[onnx.ModelProto, Origin]:
    """A proto that the caller may change, with external data left unread."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return _checked(proto, "the ModelProto"), Origin("the ModelProto")
    if isinstance(source, bytes | bytearray | memoryview):
        data, origin = bytes(source), Origin("the given bytes")
    elif isinstance(source, str) and source.startswith(hub.SCHEME):
        file = hub.HubFile.parse(source)
        data = _read_file(file.download())
        origin = Origin(repr(source), lambda location: file.sibling(location).download())
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        data, origin = _read_file(path), _file_origin(path)
    elif hasattr(source, "read"):
        data, origin = _read_stream(source)
    else:
        raise LoadError(
            f"cannot load a model from a {type(source).__name__}. Pass a path, bytes, a binary "
            "file object, a ModelProto or 'hf://org/repo/file.onnx'."
        )
    return _checked(_parse(data, origin.label), origin.label), origin


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise LoadError(
            f"cannot read {str(path)!r}: {error.strerror}. Pass the path of an .onnx file."
        ) from error


def _read_stream(stream: IO[bytes]) -> tuple[bytes, Origin]:
    try:
        is_binary = isinstance(stream.read(0), bytes)
        data = stream.read() if is_binary else None
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read the file object: {error}") from error
    if data is None:
        raise LoadError("the file object is in text mode. Open it with mode 'rb'.")
    name = getattr(stream, "name", None)
    on_disk = isinstance(name, str) and os.path.isfile(name)
    return data, _file_origin(Path(str(name))) if on_disk else Origin("the file object")


def _file_origin(path: Path) -> Origin:
    return Origin(repr(str(path)), partial(_find_beside, path.absolute()))


def _find_beside(model: Path, location: str) -> Path:
    path = model.parent / PurePosixPath(location)
    if not path.exists() and model.is_symlink():
        return _find_beside(model.parent / model.readlink(), location)
    # In the Hugging Face cache, the model and its data are both links into one blobs/ folder.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise _outside_folder(repr(str(model)), location)
    return path


def _outside_folder(label: str, location: str) -> LoadError:
    return LoadError(
        f"{label} names external data outside its own folder: {location!r}. "
        "Keep the data beside the model, under a relative name."
    )


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise LoadError(
            f"{label} is not an ONNX model, or is cut short. Download or export it again."
        ) from error


def _checked(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    # Protobuf parses empty input, and input cut between two fields, without complaint.
    if not proto.HasField("graph"):
        raise LoadError(f"{label} holds no ONNX graph. Download or export the model again.")
    if not proto.opset_import and proto.ir_version >= 3:
        raise LoadError(f"{label} names no opset, so it may be cut short. Export it again.")
    return proto
