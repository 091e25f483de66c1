"""A trace, jitted and ready to run."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from onnx2jax.dtypes import unshared
from onnx2jax.errors import OperatorError
from onnx2jax.ir import Graph
from onnx2jax.runtime.tracing import Trace, abstract
from onnx2jax.runtime.weight_cache import WeightList, WeightSource
from onnx2jax.support import background, compat

# XLA stops at 256 bits. Where there are wider vectors, elementwise kernels gain a sixth from them.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


class Program:
    def __init__(
        self, trace: Trace, inputs: Collection[str], donated: Collection[str], platform: str | None
    ) -> None:
        """`platform` is None under a caller's transformation."""
        self.weights = WeightList(trace.weights)
        self.computed, self.known = trace.computed, trace.known
        self.formulas, self.causes = trace.formulas, trace.causes
        self._donated = [index for index, name in enumerate(inputs) if name in donated]

        def named(*args: Any) -> Any:
            return trace.function(*args)

        named.__name__ = trace.name
        self.function = jax.jit(
            named,
            donate_argnums=[1 + index for index in self._donated],
            compiler_options=_CPU_OPTIONS if platform == "cpu" else None,
        )
        self._call: Callable[..., Any] = self.function

    def compile(
        self, source: WeightSource, inputs: Collection[Any], placement: Sharding | None
    ) -> None:
        """Compile for a direct call, and pack the weights."""
        inputs = [*map(unshared, inputs)]
        if placement is not None:  # the arrays' own shardings count
            weights = source.arguments(self.weights, placement)
            executable = compat.compiled(self.function.lower(weights, *inputs))
        else:
            with background.Threads() as pool:
                packing = pool.submit(jax.enable_x64(True)(source.arguments), self.weights, None)
                shapes = abstract(list(self.weights.weights))
                executable = compat.compiled(self.function.lower(shapes, *inputs))
                packing.result()
        if self.formulas:  # jit would compile again whenever a NumPy array takes a JAX one's place
            self._call = executable

    def run(self, weights: list[jax.Array], inputs: list[Any]) -> list[Any]:
        """The values that `computed` names."""
        for index in self._donated:
            # An array cannot be both donated and passed again, as one `zeros` for two states is.
            array = inputs[index]
            if isinstance(array, jax.Array) and sum(x is array for x in inputs) > 1:
                inputs[index] = array.copy()
        call = self.function if self.formulas and jax.config.jax_disable_jit else self._call
        outputs: list[Any] = call(weights, *map(unshared, inputs))
        return outputs

    def raise_fault(self, outputs: list[Any], graph: Graph) -> None:
        """That of the run which gave these outputs, if it had one. This waits for the run."""
        code, value = np.asarray(outputs[-1]).tolist()
        if code:
            cause = self.causes[code - 1]
            node = next((node for node in graph.walk() if str(node) == cause.node), None)
            raise OperatorError(cause.message(value), node=node)
