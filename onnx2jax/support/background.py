"""One job at a time beside the caller's work, such as a compile that no call waits for."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

_busy = threading.Lock()


def start(job: Callable[[], object]) -> bool:
    """False if another job is running. A job that fails is dropped, since nothing depends on it."""

    def run() -> None:
        try:
            with suppress(Exception):
                job()
        finally:
            _busy.release()

    if not _busy.acquire(blocking=False):
        return False
    try:
        # Python waits for it at exit. A daemon would be cut off inside XLA, which can crash.
        threading.Thread(target=run, name="onnx2jax", daemon=False).start()
    except RuntimeError:  # the interpreter is shutting down, or is out of threads
        _busy.release()
        return False
    return True


def wait() -> None:
    with _busy:
        pass


if hasattr(os, "register_at_fork"):  # a child would inherit the job's locks, but not its thread
    os.register_at_fork(
        before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
    )
