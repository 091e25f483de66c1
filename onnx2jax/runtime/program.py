"""A trace, jitted and ready to run."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from onnx2jax.runtime.tracing import Trace
from onnx2jax.runtime.weight_cache import WeightList

# XLA stops at 256 bits. Where there are wider vectors, elementwise kernels gain a sixth from them.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


class Program:
    def __init__(
        self, trace: Trace, inputs: Collection[str], donated: Collection[str], platform: str | None
    ) -> None:
        """`platform` is None under a caller's transformation."""
        self.weights = WeightList(trace.weights)
        self.computed, self.known = trace.computed, trace.known
        self._donated = [index for index, name in enumerate(inputs) if name in donated]
        self._direct = platform is not None
        self.function = jax.jit(
            trace.function,
            donate_argnums=[1 + index for index in self._donated],
            compiler_options=_CPU_OPTIONS if platform == "cpu" else None,
        )

    def run(self, weights: list[jax.Array], inputs: list[Any]) -> list[Any]:
        """The values that `computed` names."""
        for index in self._donated:
            # An array cannot be both donated and passed again, as one `zeros` for two states is.
            array = inputs[index]
            if isinstance(array, jax.Array) and sum(x is array for x in inputs) > 1:
                inputs[index] = array.copy()
        outputs: list[Any] = self.function(weights, *inputs)
        if self._direct and np.ndarray in map(type, inputs):
            # JAX reads a NumPy array as it runs, and the caller may refill it once we return.
            first = outputs[0]
            (jax.tree.leaves(outputs)[0] if type(first) is list else first).block_until_ready()
        return outputs
