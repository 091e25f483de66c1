"""Making our objects instances of onnxruntime's classes too, so that `isinstance` holds."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, TypeVar

from onnx2jax.errors import Onnx2JaxError

T = TypeVar("T")


def with_onnxruntime_base(ours: Callable[..., T]) -> Callable[..., T]:
    """The class, as a subclass of onnxruntime's of that name if the program has imported it."""
    theirs = getattr(sys.modules.get("onnxruntime"), ours.__name__, None)
    return overriding(ours, theirs, theirs) if isinstance(theirs, type) else ours


@cache
def overriding(ours: Any, theirs: Any, declared: Any) -> Any:
    """A subclass of `declared` in which `ours` hides every method of its base, `theirs`."""
    about = {"__module__": declared.__module__, "__qualname__": declared.__qualname__}
    if declared is not theirs:
        return type(declared)(
            declared.__name__, (declared, overriding(ours, theirs, theirs)), about
        )
    lacking = (name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name))
    return type(theirs.__name__, (ours, theirs), {name: _refusal(name) for name in lacking})


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Onnx2JaxError(
            f"{name}() needs onnxruntime's own engine, and this object is onnx2jax's. Make the "
            "session with onnxruntime, outside patch_onnxruntime()."
        )

    return refuse
