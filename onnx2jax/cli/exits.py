"""How a command ends: the exit codes, a message in place of a traceback, and Ctrl-C."""

import _thread
import importlib.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from onnx2jax.cli.console import Report, note, show
from onnx2jax.errors import InputError, LoadError, Onnx2JaxError, UnsupportedOpError
from onnx2jax.tools.comparison.peers import ComparisonError

NEGATIVE, BAD_INPUT, BAD_MODEL, CANNOT_RUN, UNAVAILABLE = range(1, 6)
_BUG, INTERRUPTED, _BROKEN_PIPE = 70, 130, 141

HELP = """\
exit codes:
  0  success
  1  the answer is no: the outputs differ, or inspect finds that the model cannot run
  2  a bad argument, input file or output file
  3  the model cannot be read
  4  the model cannot be run
  5  an optional package is missing, or there is nothing to compare with
"""
_RETRY_SECONDS = 0.05


class UsageError(InputError):
    """The arguments do not parse."""


class MissingPackageError(Onnx2JaxError):
    """The command needs an optional package, or JAX needs one for the chosen platform."""


# The first that fits applies.
_CODES: dict[type[BaseException], int] = {
    MissingPackageError: UNAVAILABLE,
    ComparisonError: UNAVAILABLE,
    InputError: BAD_INPUT,
    UnsupportedOpError: CANNOT_RUN,
    LoadError: BAD_MODEL,
    Onnx2JaxError: CANNOT_RUN,
    OSError: BAD_INPUT,
}


def require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise MissingPackageError(f"{purpose} needs {package}. Run `pip install {package}`.")


def guarded(command: Callable[[], int], *, as_json: bool) -> int:
    try:
        return command()
    except BrokenPipeError:
        _discard_stdout()
        return _BROKEN_PIPE
    except (Exception, KeyboardInterrupt) as error:
        kind, message, code = _explained(error)
    note(f"onnx2jax: {kind}: {message}")
    try:
        if as_json:
            show(Report({"error": {"type": kind, "message": message}}, ""), as_json=True)
        print(end="", flush=True)
    except OSError:
        _discard_stdout()
    return code


def _explained(error: BaseException) -> tuple[str, str, int]:
    if isinstance(error, KeyboardInterrupt):
        return "KeyboardInterrupt", "interrupted.", INTERRUPTED
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return type(error).__name__, str(error), code
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "MemoryError", f"out of memory. Choose smaller inputs. {error}".strip(), CANNOT_RUN
    note("".join(traceback.format_exception(error)))
    return type(error).__name__, f"{error}\nThis is a bug in onnx2jax.", _BUG


def _discard_stdout() -> None:
    """Python would flush it again as it exits, and complain."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C ends the block as a KeyboardInterrupt, wherever it lands."""
    hooks, pressed = (sys.unraisablehook, sys.excepthook), []

    def interrupt(*_: object) -> NoReturn:
        pressed.append(True)
        sys.excepthook = lambda *_: None  # NumPy prints whatever interrupts its import
        raise KeyboardInterrupt

    def unraisable(event: Any) -> None:
        # JAX runs a callback in each garbage collection, and Python drops what that raises.
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
        else:
            hooks[0](event)

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable
    try:
        yield
    except Exception as error:
        if pressed:  # an extension that is interrupted raises an error of its own
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook, sys.excepthook = hooks
