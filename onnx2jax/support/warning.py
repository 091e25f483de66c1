"""Warning the user, at the line of theirs that called in."""

import inspect
import traceback
import warnings

from onnx2jax.errors import Onnx2JaxWarning


def warn(message: str) -> None:
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    modules = {depth: frame.f_globals.get("__name__", "") for depth, (frame, _) in frames}
    outermost = max(depth for depth, name in modules.items() if name.startswith("onnx2jax."))
    warnings.warn(message, Onnx2JaxWarning, stacklevel=outermost + 1)
