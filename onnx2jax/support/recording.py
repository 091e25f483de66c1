"""Recording what a program gives onnxruntime that cannot be read back: weights, adapters, a seed.

`import onnx2jax` starts it, so this module imports nothing heavy, and never onnxruntime.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any

_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_REEXPORTING = "onnxruntime", "onnxruntime.capi._pybind_state"


class Additions:
    """What one `SessionOptions` or `RunOptions` was given. It lives as long as that object."""

    def __init__(self) -> None:
        self.weights: dict[str, Any] = {}
        #: The weights that the model must have. Others may be meant for another model.
        self.required: set[str] = set()
        #: Each buffer with its length. A view would keep its owner from resizing or closing it.
        self.files: dict[str, tuple[Any, int]] = {}
        self.has_adapter = False

    # These are named after the methods that they record.
    def add_initializer(self, name: str, value: Any) -> None:
        self.weights[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.weights.update(zip(names, values, strict=False))
        self.required.update(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        self.files.update(zip(names, zip(buffers, lengths, strict=False), strict=False))

    def add_active_adapter(self, adapter: Any) -> None:
        self.has_adapter = True


_additions: dict[int, Additions] = {}  # by id, as a subclass of the options may have no hash
_seed: int | None = None


def additions_to(options: object) -> Additions | None:
    return _additions.get(id(options))


def seed() -> int | None:
    """The last that `onnxruntime.set_seed` was given."""
    return _seed


@cache
def start() -> None:
    """Now if onnxruntime is imported, and otherwise as soon as it is."""
    if (extension := sys.modules.get(_EXTENSION)) is not None:
        _wrap(extension)
    else:
        sys.meta_path.insert(0, _Finder())


def _wrap(extension: ModuleType) -> None:
    for owner in ("SessionOptions", "RunOptions"):
        options = getattr(extension, owner, None)
        for name in vars(Additions):
            if name.startswith("add_") and (method := getattr(options, name, None)):
                setattr(options, name, _recorded(method, _recorder(name)))
    if set_seed := getattr(extension, "set_seed", None):
        wrapper = _recorded(set_seed, _record_seed)
        for module in (extension, *map(sys.modules.get, _REEXPORTING)):
            if getattr(module, "set_seed", None) is set_seed:
                vars(module)["set_seed"] = wrapper


def _recorded(function: Callable[..., Any], record: Callable[..., None]) -> Callable[..., Any]:
    """Only a call that onnxruntime accepts is recorded."""

    @wraps(function, assigned=("__module__", "__name__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        record(*args, **kwargs)
        return result

    wrapper.__qualname__ = function.__name__  # pickle finds a function by it
    return wrapper


def _recorder(method: str) -> Callable[..., None]:
    def record(options: object, *args: Any, **kwargs: Any) -> None:
        fresh = Additions()
        if (additions := _additions.setdefault(id(options), fresh)) is fresh:
            weakref.finalize(options, _additions.pop, id(options)).atexit = False
        getattr(additions, method)(*args, **kwargs)

    return record


def _record_seed(seed: Any) -> None:
    global _seed
    _seed = int(seed)


class _Finder:
    """Finds onnxruntime's extension wherever the other finders do, and wraps it once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _EXTENSION:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        if (spec := next(filter(None, specs), None)) and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _wrap(module)
