"""The file's own params, as the arrays that users are handed."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from onnx2jax.lowering import Weight
from onnx2jax.support import forks


class Params:
    """No program reads these arrays, so a training step may donate them without harm."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._arrays: dict[str, jax.Array] = {}

    def arrays(self, names: Iterable[str]) -> dict[str, jax.Array]:
        forks.check()
        names = list(names)
        for name in names:
            if name not in self._arrays or self._arrays[name].is_deleted():
                with jax.core.eval_context(), jax.enable_x64(True):
                    self._arrays[name] = jax.device_put(self._weights[name].value)
        return {name: self._arrays[name] for name in names}

    def changed(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `params` that are not the very arrays handed out."""
        return {
            name: x for name, x in params.items() if x is None or x is not self._arrays.get(name)
        }
