"""`onnx2jax.patch_onnxruntime`.

onnxruntime's classes stay where they are, so every name for them and every subclass stays right.
Only their `__init__` changes: it moves the new object into a subclass in which our methods come
first. Such an object needs the patch no longer.
"""

import importlib
import threading
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from onnx2jax.errors import InputError, LoadError, Onnx2JaxError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.session.binding import IOBinding
from onnx2jax.session.inference import InferenceSession
from onnx2jax.session.options import LOAD_OPTIONS
from onnx2jax.session.subclassing import overriding

_lock = threading.Lock()
_patches: dict[object, dict[str, Any]] = {}  # the options of those in force, the latest last
_changes = ExitStack()


def patch_onnxruntime(**load_options: Any) -> AbstractContextManager[object]:
    """From now on, `onnxruntime.InferenceSession(...)` makes a session of ours, in every thread.

    That holds for libraries that are already imported, and for subclasses. In a `with` statement
    the patch ends with the block, and the sessions that were made in it stay ours.

    Args:
        load_options: Options of `onnx2jax.load` for those sessions, such as `shapes="padded"`.
    """
    for name in load_options.keys() - LOAD_OPTIONS:
        raise InputError(f"load has no option {name!r}.{suggestion(name, LOAD_OPTIONS)}")
    with _lock:
        if not _patches:
            _install(_onnxruntime())
        patch = ExitStack()
        _patches[patch] = load_options
    patch.callback(_withdraw, patch)
    return patch


def _withdraw(patch: object) -> None:
    with _lock:
        del _patches[patch]
        if not _patches:
            _changes.close()


def _onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise Onnx2JaxError(
            f"there is no onnxruntime to patch: {error}. Run `pip install onnxruntime`, or use "
            "onnx2jax.InferenceSession."
        ) from error


def _their_session() -> Any:
    """A program may have put another class in the place of `onnxruntime.InferenceSession`."""
    return _onnxruntime().capi.onnxruntime_inference_collection.InferenceSession


def _install(ort: Any) -> None:
    their_binding_init = ort.IOBinding.__init__

    def start_session(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self, _Patched):
            self.__class__ = overriding(_Patched, _their_session(), self.__class__)
        _Patched.__init__(self, *args, **kwargs)

    def start_binding(self: Any, session: Any) -> None:
        if isinstance(session, InferenceSession):
            self.__class__ = overriding(IOBinding, ort.IOBinding, self.__class__)
            IOBinding.__init__(self, session)
        else:
            their_binding_init(self, session)

    for owner, start in ((_their_session(), start_session), (ort.IOBinding, start_binding)):
        _changes.callback(setattr, owner, "__init__", vars(owner)["__init__"])
        owner.__init__ = wraps(owner.__init__)(start)  # `inspect.unwrap` still finds theirs


class _Patched(InferenceSession):
    """A session that a program has asked onnxruntime for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _lock:
            options = next(reversed(_patches.values()), {})
        try:
            InferenceSession.__init__(self, *args, **(options | kwargs))
        except LoadError as error:
            error.args = (
                f"{error}\npatch_onnxruntime() gave this model to onnx2jax. To leave it to "
                "onnxruntime, make its session before the patch, or after its `with` block.",
            )
            raise

    def get_session_options(self) -> Any:
        return self._sess_options or _onnxruntime().SessionOptions()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle cannot find a class that `overriding` has made, so it gets the program's own."""
        declared = type(self).__bases__[0]
        return restore_session, (None if declared is _Patched else declared,), self.__getstate__()

    @property
    def _sess(self) -> Any:
        """What onnxruntime's `run` works through, when a subclass calls it without `super`."""
        return SimpleNamespace(
            run=partial(InferenceSession.run, self),
            run_async=partial(InferenceSession.run_async, self),
            is_webgpu_graph_capture_enabled=lambda: False,
        )


def restore_session(declared: type | None) -> Any:
    """Pickles name this function, so it keeps its name and its argument."""
    theirs = _their_session()
    return object.__new__(overriding(_Patched, theirs, declared or theirs))


restore_session.__module__ = "onnx2jax"
_blank = restore_session  # its name in the pickles of earlier releases
