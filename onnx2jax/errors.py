"""The errors and warnings that users see."""

import inspect
import traceback
import warnings
from typing import Any


class Onnx2JaxError(Exception):
    """Base of every error that onnx2jax raises."""

    #: The node at fault, if the error is about one. It has a `name` and an `op_type`.
    node: Any = None

    def __init__(self, *args: object, node: Any = None) -> None:
        super().__init__(*args)
        self.node = node

    def __reduce__(self) -> tuple[Any, ...]:
        # A node holds functions and whole subgraphs, so only the message goes to another process.
        return type(self), self.args, vars(self) | {"node": None}


class LoadError(Onnx2JaxError):
    """The model cannot be read, or is not a valid ONNX graph."""


class UnsupportedOpError(LoadError):
    """The model uses operators or attributes that have no lowering."""


class InputError(Onnx2JaxError, ValueError):
    """An input, a parameter or an option does not fit the model."""


class OperatorError(Onnx2JaxError):
    """A node cannot be computed from the inputs that reach it."""


class DynamicShapeError(Onnx2JaxError):
    """A node needs actual values, and has only their shapes, as under `jax.jit`."""


class Onnx2JaxWarning(UserWarning):
    """Category of every warning that onnx2jax gives."""


def warn(message: str) -> None:
    """At the line of the user's that called in."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    modules = {depth: frame.f_globals.get("__name__", "") for depth, (frame, _) in frames}
    outermost = max(depth for depth, name in modules.items() if name.startswith("onnx2jax."))
    warnings.warn(message, Onnx2JaxWarning, stacklevel=outermost + 1)
