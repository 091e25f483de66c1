"""Weights: constants that reach a program as arguments, perhaps rearranged by a recipe."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax

from onnx2jax.dtypes import DType, NDArray


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor from the file, or a pure JAX function of such tensors that is computed once."""

    #: Tells it from the module's other weights, and is the same in each load of one graph.
    name: str
    shape: tuple[int, ...]
    dtype: DType
    value: NDArray | None = field(default=None, repr=False)
    param: str | None = None  # its name in `Model.params`
    recipe: Callable[..., jax.Array] | None = None
    operands: tuple["Weight", ...] = field(default=(), repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)  # the recipe's keyword arguments
    depth: int = 0  # of the longest chain of recipes that leads to it
    #: What `derive` has made of it so far.
    derived: dict[Hashable, "Weight"] = field(default_factory=dict, repr=False)

    @staticmethod
    def stored(value: NDArray, name: str, *, trainable: bool = False) -> "Weight":
        return Weight(name, value.shape, value.dtype, value, name if trainable else None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def sources(self) -> tuple["Weight", ...]:
        """All the weights that this one is computed from, and then itself."""
        return (*dict.fromkeys(x for operand in self.operands for x in operand.sources), self)

    @cached_property
    def leaves(self) -> tuple["Weight", ...]:
        """The stored ones among its `sources`."""
        return tuple(x for x in self.sources if x.recipe is None)

    def compute(self, arrays: dict["Weight", jax.Array]) -> jax.Array:
        """Run the recipe. `arrays` holds the leaves, and keeps every result."""
        if self not in arrays:
            assert self.recipe is not None
            operands = (operand.compute(arrays) for operand in self.operands)
            arrays[self] = self.recipe(*operands, **self.options)
        return arrays[self]


def derive(
    recipe: Callable[..., jax.Array], operands: Sequence[Weight], name: str = "", /, **options: Any
) -> Weight:
    """The weight `recipe(*operands, **options)`; the same object each time it is asked for."""
    key = (recipe, tuple(operands), tuple(options.items()))
    known = operands[0].derived
    if key not in known:
        with jax.core.eval_context(), jax.enable_x64(True):
            structs = (jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands)
            result = jax.eval_shape(partial(recipe, **options), *structs)
        depth = 1 + max(operand.depth for operand in operands)
        name = name or f"{recipe!r} of {[operand.name for operand in operands]} with {options}"
        weight = Weight(
            name, result.shape, result.dtype, None, None, recipe, tuple(operands), options, depth
        )
        known.setdefault(key, weight)  # another thread may have been here first
    return known[key]
