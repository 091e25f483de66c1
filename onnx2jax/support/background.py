"""Work beside the caller's own, such as a compile that no call waits for.

Python must not shut down while a thread is inside XLA, or the process crashes. So every thread
that may use JAX starts here, and the exit waits for it.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_NAME = "onnx2jax"
_busy = threading.Lock()


def spawn(job: Callable[[], object]) -> None:
    threading.Thread(target=job, name=_NAME, daemon=False).start()


class Threads:
    """Gives each job a thread. The block's end waits for them all, unless Ctrl-C ends it.

    A `ThreadPoolExecutor` refuses work once the main thread has ended, and if Ctrl-C interrupts
    its wait, Python takes the thread for finished.
    """

    def __init__(self) -> None:
        self._futures: list[futures.Future[Any]] = []

    def submit(self, job: Callable[..., Result], *args: Any) -> futures.Future[Result]:
        future = futures.Future[Result]()

        def run() -> None:
            try:
                future.set_result(job(*args))
            except BaseException as error:
                future.set_exception(error)

        spawn(run)
        self._futures.append(future)
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not KeyboardInterrupt:
            futures.wait(self._futures)


def start(job: Callable[[], object]) -> bool:
    """One job at a time: False if another is running. A job that fails is dropped."""

    def run() -> None:
        try:
            with suppress(Exception):
                job()
        finally:
            _busy.release()

    if not _busy.acquire(blocking=False):
        return False
    try:
        spawn(run)
    except RuntimeError:  # the interpreter is shutting down, or is out of threads
        _busy.release()
        return False
    return True


def wait() -> None:
    """For the job of `start`."""
    with _busy:
        pass


@atexit.register
def _finish() -> None:
    """A thread is left only if Ctrl-C cut Python's own wait short. Another kills the process."""
    while threads := [x for x in threading.enumerate() if x.name == _NAME and x.is_alive()]:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with suppress(AttributeError, OSError, ValueError):  # there is none, or it is closed
            sys.stdout.flush()
        threads[0].join()


if hasattr(os, "register_at_fork"):  # a child would inherit the job's locks, but not its thread
    os.register_at_fork(
        before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
    )
