"""Opting in to keeping traced and compiled programs on disk."""

import importlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from onnx2jax.errors import InputError
from onnx2jax.runtime.trace_store import STORE
from onnx2jax.support import files

_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_CHECKED = "checked-by-onnx2jax"  # lists the entries that need not be read again
_ZSTANDARD = b"\x28\xb5\x2f\xfd"  # how each of its frames starts


def enable_persistent_cache(directory: str | os.PathLike[str]) -> None:
    """Keep compiled programs in a folder, so that later processes skip tracing and compiling.

    This sets JAX's global compilation cache, so it applies to all of the process's JAX code.
    The folder holds machine code: let only those you trust write to it.
    """
    folder = Path(directory).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {str(folder)!r} as a cache: {error.strerror}.") from error
    remove_damaged(folder)
    compilation_cache.reset_cache()  # JAX reads these settings only once
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # By default JAX skips what compiles in under a second, as most small models do.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    STORE.folder = folder


def remove_damaged(folder: Path) -> None:
    """JAX writes an entry in place, so a kill or a full disk leaves part of one.

    It never overwrites an entry, so every later process would fail to read it, warn and compile.
    """
    if not os.access(folder, os.W_OK):
        return
    known, intact = set(), set()
    with suppress(OSError):
        known = set((folder / _CHECKED).read_bytes().splitlines())
    for entry in folder.glob("*-cache"):
        # Another process may be doing the same. An entry that cannot be judged here stays.
        with suppress(OSError, ImportError, MemoryError):
            if not _ENTRY.fullmatch(entry.name):
                continue
            stat = entry.stat()
            stamp = os.fsencode(f"{entry.name} {stat.st_size} {stat.st_ctime_ns}")
            if stamp in known or _decompresses(entry.read_bytes()):
                intact.add(stamp)
            else:
                entry.unlink()
    if intact != known:
        with suppress(InputError), files.replacing(folder / _CHECKED) as file:
            file.write(b"\n".join(sorted(intact)))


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
