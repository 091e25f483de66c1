"""The two names that a model's pickle of format 1 holds, in modules that are gone."""

import sys
from types import ModuleType

_MOVED = {"onnx2jax.model": "Model", "onnx2jax.runtime.engine": "restore"}


class _FormerModule(ModuleType):
    """Imports nothing until a pickle asks for its name."""

    def __getattr__(self, name: str) -> object:
        if name != _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["onnx2jax"], name)


def register_former_modules() -> None:
    sys.modules.update({name: _FormerModule(name) for name in _MOVED})
