"""Opting in to keeping traced and compiled programs on disk."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from onnx2jax.errors import InputError
from onnx2jax.runtime.trace_store import STORE
from onnx2jax.support import cache_repair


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
    cache_repair.remove_damaged(folder)
    compilation_cache.reset_cache()  # JAX reads these settings only once
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # By default JAX skips what compiles in under a second, as most small models do.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    STORE.folder = folder
