"""Removing damaged programs from JAX's cache on disk.

JAX writes an entry in place, so a kill or a full disk leaves part of one. It never overwrites an
entry, so every later process would fail to read it, warn and compile.
"""

import importlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from onnx2jax.errors import InputError
from onnx2jax.support import files

_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_SOUND = "checked-by-onnx2jax"  # lists the entries that need not be read again
_ZSTANDARD = b"\x28\xb5\x2f\xfd"  # how each of its frames starts


def remove_damaged(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        return
    known, sound = set(), set()
    with suppress(OSError):
        known = set((folder / _SOUND).read_bytes().splitlines())
    for entry in folder.glob("*-cache"):
        # Another process may be doing the same. An entry that cannot be judged here stays.
        with suppress(OSError, ImportError, MemoryError):
            if not _ENTRY.fullmatch(entry.name):
                continue
            stat = entry.stat()
            stamp = os.fsencode(f"{entry.name} {stat.st_size} {stat.st_ctime_ns}")
            if stamp in known or _decompresses(entry.read_bytes()):
                sound.add(stamp)
            else:
                entry.unlink()
    if sound != known:
        with suppress(InputError), files.replacing(folder / _SOUND) as file:
            file.write(b"\n".join(sorted(sound)))


def _decompresses(data: bytes) -> bool:
    """JAX uses Zstandard where it is installed, and otherwise zlib. A cache may hold both."""
    codec: Any = _zstandard() if data.startswith(_ZSTANDARD) else zlib
    damaged: type[Exception] = zlib.error if codec is zlib else codec.ZstdError
    try:
        return bool(codec.decompress(data))
    except damaged:
        return False


def _zstandard() -> ModuleType:
    try:
        return importlib.import_module("compression.zstd")  # from Python 3.14
    except ImportError:
        return importlib.import_module("zstandard")
