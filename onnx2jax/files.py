"""Writing files so that a failure leaves what was there before."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx2jax.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends without an error."""
    target = Path(path).expanduser()
    partial = target.parent / f".{target.name}.{secrets.token_hex(4)}.partial"
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {str(target)!r}: {error.strerror or error}. Choose a file in a folder "
            "that exists and has room."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def check_output(output: str, *sources: str) -> None:
    """Refuse, before any long work, an output that cannot be written or is one of the sources."""
    target = os.path.expanduser(output)
    folder = os.path.dirname(target) or "."
    if not output or os.path.isdir(target):
        raise InputError(f"cannot write {output!r}, which names no file. Choose another name.")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {output!r}: its folder is missing or read-only.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"cannot write {output!r}, which is not a regular file.")
    for source in map(os.path.expanduser, sources):
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(target, source):
            raise InputError(f"writing {output!r} would overwrite {source!r}. Choose another name.")
