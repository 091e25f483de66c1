"""Where the names that released pickles hold are now."""

import importlib
import sys
from types import ModuleType

# From each former module and name to the present ones, all within onnx2jax.
_MOVED = {
    "model": {"Model": "api.model.Model"},
    "frozen": {"FrozenModel": "api.frozen.FrozenModel"},
    "generation.loop": {"generate": "generation.generating.generate"},
    "loader": {"load": "api.loading.load"},
    "persistent_cache": {"enable_persistent_cache": "api.persistent_cache.enable_persistent_cache"},
    "graph.signature": {"ValueSpec": "ir.signature.ValueSpec"},
    "runtime.engine": {"restore": "api.structure.restore"},
}


class _FormerModule(ModuleType):
    """Imports nothing until a pickle asks for one of its names."""

    def __getattr__(self, name: str) -> object:
        names = _MOVED[self.__name__.removeprefix("onnx2jax.")]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, present = names[name].rpartition(".")
        return getattr(importlib.import_module(f"onnx2jax.{module}"), present)


def register_former_modules() -> None:
    for name in _MOVED:
        sys.modules[f"onnx2jax.{name}"] = _FormerModule(f"onnx2jax.{name}")
