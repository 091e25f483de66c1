"""Warnings about how a model is being called. Each is given once."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.ir import Module, Weight
from onnx2jax.ir.inference import with_inputs
from onnx2jax.runtime.narrowing import narrowing_risk
from onnx2jax.runtime.shapes import infer_shapes
from onnx2jax.runtime.target import Target
from onnx2jax.support import compat
from onnx2jax.support.warning import warn

_COSTLY_TO_EMBED = 64 << 20
_MANY_COMPILES = 10


class Advice:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._settled: set[str] = set()
        self._safe_to_narrow: set[str] = set()
        self._recompiles = 0

    def after_tracing(
        self, feeds: Mapping[str, Any], target: Target, *, weights_traced: bool
    ) -> None:
        module = self._module
        shapes = repr(jax.tree.map(np.shape, dict(feeds)))  # a longer sum is larger
        if not (target.x64 or "narrowing" in self._settled or shapes in self._safe_to_narrow):
            if risk := _narrowing_risk(with_inputs(module, feeds), feeds):
                self._settle("narrowing", risk)
            self._safe_to_narrow.add(shapes)
        if not weights_traced and "embedding" not in self._settled:
            self._settle("embedding", _embedding_cost(module))

    def after_compiling(self, obstacles: Sequence[str]) -> None:
        """`obstacles` say why sizes that vary cannot be padded."""
        self._recompiles += bool(obstacles)
        if self._recompiles == _MANY_COMPILES and obstacles:
            warn(
                f"the model keeps compiling for new shapes, because {obstacles[0]}. Bring your "
                'inputs to a few shapes, or load the model with shapes="exact" to accept this.'
            )

    def _settle(self, topic: str, message: str | None) -> None:
        self._settled.add(topic)
        if message:
            warn(message)


def _narrowing_risk(module: Module, feeds: Mapping[str, Any]) -> str | None:
    names = (name for node in module.graph.walk() for name in (*node.inputs, *node.outputs))
    found = {module.type_of(name).dtype for name in names if name}
    if all(dtype is not None and dtype.kind == "f" and dtype.itemsize < 8 for dtype in found):
        return None
    return narrowing_risk(module.graph, module.constants, infer_shapes(module, feeds))


def _embedding_cost(module: Module) -> str | None:
    size = sum(
        x.size * x.dtype.itemsize for x in module.constants.values() if isinstance(x, Weight)
    )
    if size <= _COSTLY_TO_EMBED or not compat.embeds_closed_over_arrays():
        return None
    return (
        f"if a jitted function closes over this model, this version of JAX copies its "
        f"{size >> 20} MB of weights into the program, and compiles slowly. Pass "
        "model.freeze(...) as an argument, use jax 0.12, or set "
        "JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1 before importing JAX."
    )
