"""What a lowering may ask of the program that is being traced."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax

from onnx2jax.dtypes import DType
from onnx2jax.ir import RNG_KEY, Graph, Node, Options
from onnx2jax.ir.weights import Weight, derive
from onnx2jax.lowering.budget import FoldBudget
from onnx2jax.lowering.layout import ChannelsLast, Layout, to_channels_last
from onnx2jax.lowering.static import Tensor, is_host_only, is_known, to_jax


class NeedsHost(Exception):
    """A node cannot be traced as it stands. The runtime cuts the graph there and tries again.

    `value` names the value that must be known; without one, the whole node must run on the host.
    `reason` completes a sentence that starts with the node.
    """

    def __init__(self, reason: str, value: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.value = value
        self.nodes: list[Node] = []  # from the node that raised, out through its enclosing nodes


def _outside_a_program(*args: object) -> NoReturn:
    raise NeedsHost("needs a program to run in")


@dataclass(frozen=True)
class Context:
    options: Options
    #: The platform being compiled for. None under a caller's transformation, where any may be.
    platform: str | None
    #: The only packed weights that there are, in a frozen model. None if any can be made.
    held: frozenset[Weight] | None = None
    #: Gives the array of a weight.
    fetch: Callable[[Weight], jax.Array] = _outside_a_program
    #: Computes a graph's outputs from its inputs and captures, by name.
    run_graph: Callable[[Graph, dict[str, Any], "Context"], list[Any]] = _outside_a_program
    #: Whether the node runs on the host between programs, with actual values.
    eager: bool = False
    #: Names of the values that some shape depends on. They are folded whatever their size.
    deciding: Collection[str] = frozenset()
    node: Node = field(default=Node("", (), ()))
    values: Mapping[str, Any] = field(default_factory=dict)
    folded: FoldBudget = field(default_factory=FoldBudget)

    def array(self, value: Any) -> Any:
        """Any kind of tensor as a JAX array in ONNX layout; a sequence as a list of them."""
        if isinstance(value, jax.Array) or value is None:
            return value
        if isinstance(value, Weight):
            return self.fetch(value)
        if isinstance(value, ChannelsLast):
            return value.restored()
        if is_host_only(value):
            raise NeedsHost("works on strings, maps or 6-bit floats, which XLA cannot hold")
        if isinstance(value, list):
            return [self.array(item) for item in value]
        return to_jax(np.asarray(value))

    def plain(self, value: Any) -> Any:
        """Like `array`, but a known value stays known."""
        return value if is_known(value) else self.array(value)

    def known(self, value: Any, name: str | None = None) -> Any:
        """The value in NumPy. If it is only known at run time, ask the runtime for it."""
        if is_known(value):
            return value
        if isinstance(value, list):
            return [self.known(item, name) for item in value]
        if self.eager and not isinstance(array := self.array(value), jax.core.Tracer):
            return np.asarray(array)
        subject = repr(name) if name else "its inputs"
        raise NeedsHost(f"has a result whose shape depends on the values of {subject}", name)

    def reserve(self, shape: Sequence[int], dtype: DType) -> None:
        """Refuse a result that is over a limit. Ask before computing a large one in NumPy."""
        self.options.limits.check_tensor(shape, dtype, "its result")
        if not self.eager:
            self.folded.check(math.prod(shape) * dtype.itemsize, self.options.limits)

    def packed(
        self, recipe: Callable[..., jax.Array], *tensors: Tensor, **options: Any
    ) -> jax.Array:
        """`recipe(*tensors, **options)`, computed once for all calls if the tensors are weights.

        `recipe` is a pure JAX function defined at module level, and `options` are hashable.
        """
        array: jax.Array = self.array(self.derived(recipe, *tensors, **options))
        return array

    def derived(self, recipe: Callable[..., jax.Array], *tensors: Tensor, **options: Any) -> Tensor:
        """Like `packed`, but a function of weights stays a weight, for further packing."""
        if all(isinstance(tensor, Weight) for tensor in tensors):
            return derive(recipe, tensors, **options)
        return recipe(*map(self.array, tensors), **options)

    def channels_last(self, x: Tensor) -> jax.Array:
        """The (N, C, ...) tensor as an (N, ..., C) array."""
        stored: jax.Array = to_channels_last(
            x if isinstance(x, ChannelsLast) else self.array(x), x.ndim
        )
        return stored

    def stored(self, *tensors: Tensor) -> tuple[Layout, list[Tensor]]:
        """Tensors of one rank, in one layout: channels-last if any of them is."""
        rank = tensors[0].ndim
        if any(isinstance(x, ChannelsLast) for x in tensors):
            return Layout(rank, True), [self.channels_last(x) for x in tensors]
        known = all(map(is_known, tensors))
        return Layout(rank, False), [x if known else self.array(x) for x in tensors]

    def by_platform(
        self, *, cpu: Callable[[], jax.Array], other: Callable[[], jax.Array]
    ) -> jax.Array:
        """The result of whichever function suits the platform that the program is lowered for."""
        if self.platform is None:
            on_cpu = self.options.tracing("cpu")(cpu)
            result: jax.Array = lax.platform_dependent(cpu=on_cpu, default=other)
            return result
        return cpu() if self.platform == "cpu" else other()

    def barrier(self, x: jax.Array, *, cpu_only: bool) -> jax.Array:
        """The same array. XLA fuses nothing across it."""
        held = partial(lax.optimization_barrier, x)
        return self.by_platform(cpu=held, other=lambda: x) if cpu_only else held()

    def wants(self, output: int) -> bool:
        """Whether the node names this optional output."""
        return any(self.node.outputs[output : output + 1])

    def run(self, graph: Graph, inputs: Sequence[Any] = (), *, step: Any = None) -> list[Any]:
        """Run one of the node's subgraphs. `step` gives each iteration its own random numbers."""
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values = {name: self.values[name] for name in graph.captures}
        if step is not None and RNG_KEY in values:
            values[RNG_KEY] = _fold_in(values[RNG_KEY], step)
        values.update(zip(graph.inputs, inputs, strict=True))
        return [self.plain(output) for output in self.run_graph(graph, values, self)]


def _fold_in(key_data: jax.Array, step: Any) -> jax.Array:
    keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (0, None))(keys, step))
