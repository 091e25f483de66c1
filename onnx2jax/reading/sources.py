"""Reading a `ModelProto` from wherever the user keeps it."""

import mmap
import os
import re
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import onnx

from onnx2jax.errors import LoadError
from onnx2jax.reading import formats, hub, wire
from onnx2jax.reading.external import Origin, find_beside

Source: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto
)


def read(source: Source) -> tuple[onnx.ModelProto, Origin, dict[int, memoryview]]:
    """A proto that the caller may change, with external data left unread.

    The last result holds the `raw_data` that is left out of large initializers, by their index.
    """
    raw_data: dict[int, memoryview] = {}
    if isinstance(source, onnx.ModelProto):
        proto, origin = onnx.ModelProto(), Origin("the ModelProto")
        proto.CopyFrom(source)
    else:
        data, origin = _contents(source)
        rest, raw_data = wire.without_weights(data)
        proto = formats.parse(rest, origin.label, size=len(data))
    # Protobuf parses input that is cut between two fields without complaint.
    if not proto.HasField("graph"):
        raise LoadError(f"{origin.label} holds no ONNX graph. Download or export the model again.")
    if not proto.opset_import and proto.ir_version not in (1, 2):  # those had no opsets
        raise LoadError(
            f"{origin.label} names no opset, so it may be cut short. Download or export it again."
        )
    return proto, origin, raw_data


def version(source: Source) -> tuple[int, int] | None:
    """For the path of a regular file, something that changes when another file takes its place."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((found := os.stat(os.path.expanduser(source))).st_mode):
                return found.st_ino, found.st_ctime_ns
    return None


def _contents(source: object) -> tuple[bytes | memoryview, Origin]:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), Origin("the given data")
    if isinstance(source, str) and hub.is_address(source):
        file = hub.HubFile.parse(source)
        origin = Origin(repr(source), lambda location: file.sibling(location).download())
        return _read_file(file.download(), origin.label), origin
    if isinstance(source, str) and re.match("https?://", source):
        raise LoadError(
            f"{source!r} is a web address. Download the file first, or name one on huggingface.co "
            "as 'hf://org/repo/file.onnx'."
        )
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(os.fsdecode(source)))
        origin = _file_origin(path)
        return _read_file(path, origin.label), origin
    if hasattr(source, "read"):
        return _read_stream(source)
    raise LoadError(
        f"cannot load a model from a {type(source).__name__}. Pass a path, bytes, a binary "
        "file object, a ModelProto or 'hf://org/repo/file.onnx'."
    )


def _read_file(path: Path, label: str) -> bytes | memoryview:
    try:
        if path.is_dir():
            raise LoadError(f"{label} is a folder. {_models_in(path)}")
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= formats.MOST_BYTES:
                return _mapped(file)
            formats.refuse_other_file_type(file.read(formats.HEAD), label)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LoadError(
            f"cannot read {label[:500]}: {reason}. Pass the path of an .onnx file."
        ) from error
    raise LoadError(
        f"{label} has {size:,} bytes, and no ONNX file is over 2 GB. If it holds a model's "
        "external data, load the .onnx file beside it. Otherwise export it with external data."
    )


def _mapped(file: IO[bytes]) -> bytes | memoryview:
    """The mapping lasts only while the model is parsed, so the file may change afterwards."""
    try:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError):  # it is empty, or a pipe
        return file.read()


def _models_in(folder: Path) -> str:
    files = (*folder.glob("*"), *folder.glob("onnx/*"))
    named = [file for file in files if file.suffix.lower() == ".onnx" and file.is_file()]
    models = sorted(str(file) for file in named if file.stat().st_size)
    if not models:
        found = "Every .onnx file in it is empty" if named else "It has no .onnx file"
        return f"{found}. Pass the path of a model, or export one to ONNX."
    return f"Pass the path of a model in it, such as {min(models, key=len)!r}."


def _read_stream(stream: Any) -> tuple[bytes, Origin]:
    name = getattr(stream, "name", None)
    on_disk = isinstance(name, str) and os.path.isfile(name)
    origin = _file_origin(Path(str(name))) if on_disk else Origin("the file object")
    try:
        start = stream.tell() if hasattr(stream, "seekable") and stream.seekable() else 0
        data = stream.read() if isinstance(stream.read(0), bytes) else None
    except Exception as error:  # a stream may decompress or download as it is read
        raise LoadError(f"cannot read {origin.label}: {error}. Open it again.") from error
    if data is None:
        raise LoadError(f"{origin.label} is open in text mode. Open it with mode 'rb'.")
    if start and not data:
        raise LoadError(f"{origin.label} is already at its end. Rewind it with seek(0).")
    return data, origin


def _file_origin(path: Path) -> Origin:
    return Origin(repr(str(path)), partial(find_beside, path.absolute()))
