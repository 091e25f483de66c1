"""Making Ctrl-C end a command as a KeyboardInterrupt, wherever it lands."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_RETRY_SECONDS = 0.05


@contextmanager
def interruptible() -> Iterator[None]:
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
