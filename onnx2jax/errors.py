"""The errors and warnings that users see."""


class Onnx2JaxError(Exception):
    """Base of every error that onnx2jax raises."""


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
