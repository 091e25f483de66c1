"""Writing files so that a failure leaves what was there before.

A file is written under a hidden name and then renamed. Its writer locks it, and the system drops
the lock when the writer dies, so others can tell work in progress from what a kill left behind.
Nobody waits for a writer, so a signal handler may write while the code that it interrupted does.
"""

import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnx2jax.errors import InputError

_DRAFT = ".onnx2jax-{}.partial"
_LONGEST_WRITE = 24 * 3600  # seconds; where there are no locks, an older file has no writer


class Access(NamedTuple):
    """Who may use a file."""

    mode: int
    owner: int
    group: int

    @classmethod
    def of(cls, path: Path) -> "Access | None":
        try:
            found = path.stat()
        except OSError:
            return None
        return cls(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid)

    def give_to(self, path: Path) -> None:
        """As far as this user and this file system allow."""
        for owner, group in ((-1, self.group), (self.owner, -1)):
            with suppress(OSError, AttributeError):
                os.chown(path, owner, group)
        with suppress(OSError):
            path.chmod(self.mode)


@dataclass(frozen=True)
class Draft:
    """A file that has no name of its own yet."""

    path: Path
    file: BinaryIO

    def publish(self, target: Path) -> None:
        self._finish()
        self.path.replace(target)
        _sync_folder(target.parent)

    def publish_if_free(self, target: Path) -> bool:
        self._finish()
        try:
            os.link(self.path, target)  # unlike a rename, it never replaces
        except OSError:  # the name is taken, or the file system has no hard links
            if os.path.lexists(target):
                return False
            self.path.rename(target)
        self.path.unlink(missing_ok=True)
        _sync_folder(target.parent)
        return True

    def _finish(self) -> None:
        if not self.file.closed:
            self.file.flush()
            os.fsync(self.file.fileno())
        if sys.platform == "win32":  # which cannot rename an open file
            self.file.close()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends without an error."""
    target = Path(path).expanduser()
    with drafting(target, Access.of(target)) as draft:
        yield draft.file
        draft.publish(target)


@contextmanager
def drafting(target: Path, access: Access | None) -> Iterator[Draft]:
    """A draft beside `target`. Published or not, it counts as in progress until the block ends."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600 if access else 0o666)

    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"cannot write {str(target)!r}, which is not a regular file.")
    _remove_abandoned_drafts(target.parent)
    path = target.parent / _DRAFT.format(secrets.token_hex(8))
    try:
        while True:
            with open(path, "xb", opener=opener) as file:
                with suppress(OSError):
                    _lock(file, writer=True)
                if not path.exists():  # until it was locked, it looked abandoned
                    path = target.parent / _DRAFT.format(secrets.token_hex(8))
                    continue
                if access:
                    access.give_to(path)
                yield Draft(path, file)
                return
    except OSError as error:
        raise InputError(
            f"cannot write {str(target)!r}: {error.strerror or error}. Choose a file in a folder "
            "that exists and has room."
        ) from error
    finally:
        with suppress(OSError):
            path.unlink()


def has_writer(path: Path) -> bool:
    """Whether the file may still be within its `drafting` block, in any process."""
    try:
        with path.open("rb") as file:
            return _has_writer(file)
    except OSError:
        return True


def _has_writer(file: BinaryIO) -> bool:
    try:
        _lock(file, writer=False)
    except BlockingIOError:
        return True
    except OSError:
        return time.time() - os.fstat(file.fileno()).st_mtime < _LONGEST_WRITE
    return False


def _lock(file: BinaryIO, *, writer: bool) -> None:
    if sys.platform == "win32":
        raise OSError("there is no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if writer else fcntl.LOCK_SH | fcntl.LOCK_NB)


def _remove_abandoned_drafts(folder: Path) -> None:
    for path in filter(os.path.isfile, listed(folder, _DRAFT.format("*"))):
        with suppress(OSError), path.open("rb") as file:
            if not _has_writer(file):
                if sys.platform == "win32":
                    file.close()
                path.unlink()  # under the lock, so that a writer who is about to take it notices


def listed(folder: Path, pattern: str = "*") -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:
        return []


def _sync_folder(folder: Path) -> None:
    """So that after a power cut, a later step is never on disk without this one."""
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
