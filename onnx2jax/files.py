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


def refuse_to_overwrite(output: str, source: str) -> None:
    if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
        raise InputError(f"writing {output!r} would overwrite the model. Choose another name.")
