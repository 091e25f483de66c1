"""A model's external data files, which must lie in its own folder."""

import mmap
import ntpath
import os
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from onnx2jax.errors import LoadError
from onnx2jax.reading import formats, hub


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    label: str
    #: The file at a relative location, or None if links lead it out of the model's folder.
    find_beside: Callable[[str], Path | None] | None = None
    _mapped: dict[str, mmap.mmap | bytes] = field(default_factory=dict)

    def view(self, location: str, offset: int, size: int, tensor: str) -> memoryview:
        """A tensor's bytes, mapped and not read."""
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        data = self._mapped[location]
        # A pointer file can be long enough to pass for a small model's weights.
        if offset + size > len(data) or formats.is_pointer(data[: formats.HEAD]):
            problem = formats.identify(data[: formats.HEAD]) or (
                f"cut short. It has {len(data):,} bytes, but tensor {tensor!r} ends at "
                f"{offset + size:,}. Download or copy it again"
            )
            raise self._error(location, f"which is {problem}")
        return memoryview(data)[offset : offset + size]

    def _map(self, location: str) -> mmap.mmap | bytes:
        if self.find_beside is None:
            raise self._error(location, "whose folder is unknown. Load the model by its path")
        # Windows' rules find the absolute paths and the separators of either system.
        named = PureWindowsPath(location)
        climbs = any(x.normpath(location).split(x.sep)[0] == ".." for x in (ntpath, posixpath))
        try:
            path = None if named.anchor or climbs else self.find_beside(location)
            if path is None:
                raise self._error(
                    location,
                    "which leads outside the model's folder. Keep the data itself, not a link "
                    "to it, in that folder, under a relative name",
                )
            if not path.is_file():  # opening a pipe would wait for ever
                state = "not a regular file" if path.exists() else "missing"
                remedy = f"Copy or download it to {str(path)!r}"
                raise self._error(location, f"which is {state}. {remedy}")
            if path.stat().st_size == 0:
                return b""
            with path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            problem = f"which cannot be read: {error}. Keep a readable copy beside the model"
            raise self._error(location, problem) from error

    def _error(self, location: str, problem: str) -> LoadError:
        return LoadError(f"{self.label} keeps weights in the file {location!r}, {problem}.")


def release(arrays: Iterable[Any]) -> None:
    """Let go of the pages of the data files behind any of these. They are read again on demand."""
    for owner in arrays:
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            with suppress(OSError):  # the process may have locked its memory
                owner.madvise(mmap.MADV_DONTNEED)


def find_beside(model: Path, location: str) -> Path | None:
    """A model that is a link has two folders: the link's, and that of the file it leads to."""
    path = model.parent / location
    if model.is_symlink() and not os.path.lexists(path):
        other = find_beside(model.parent / model.readlink(), location)
        return other if other is None or other.exists() else path
    real = Path(os.path.realpath(path))
    folders = (model.parent.resolve(), model.resolve().parent, *hub.blob_folders(model))
    return path if any(map(real.is_relative_to, folders)) else None
