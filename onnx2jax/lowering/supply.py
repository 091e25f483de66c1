"""How a program gets its weights, as far as that bears on the choice of kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax

from onnx2jax.errors import InputError
from onnx2jax.ir import Weight
from onnx2jax.support.kernel_types import Invertible


@dataclass(frozen=True)
class WeightSupply:
    #: The only packed weights that there are, as in a frozen model. None if any can be made.
    frozen: frozenset[Weight] | None = None
    #: The params that a caller's transformation traces, and that each call must therefore pack.
    traced_params: frozenset[str] = frozenset()
    #: The params that do not have the file's values.
    replaced_params: frozenset[str] = frozenset()
    #: Gives a weight that has the file's values, even after the trace: a gradient then asks for
    #: packings of its own.
    from_file: Callable[[Weight], jax.Array] | None = None

    def is_from_file(self, weight: Weight) -> bool:
        return self.from_file is not None and not _has_any(weight, self.replaced_params)

    def is_prepacked(self, weight: Weight) -> bool:
        """Whether a call gets the weight without computing it."""
        if self.frozen is None:
            return not _has_any(weight, self.traced_params)
        return weight in self.frozen or self.is_from_file(weight)

    def can_give(self, weight: Weight) -> bool:
        if self.frozen is None or self.is_prepacked(weight) or weight in self._packings:
            return True
        return weight.recipe is not None and all(map(self.can_give, weight.operands))

    def give(self, held: Mapping[Weight, jax.Array], weight: Weight) -> jax.Array:
        """The weight's array, from those that are held."""
        if weight in held:
            return held[weight]
        if self.from_file and self.is_from_file(weight):
            return self.from_file(weight)
        if packed := self._packings.get(weight):
            assert isinstance(packed.recipe, Invertible)
            operands = packed.recipe.unpack(held[packed], *packed.operands, **packed.options)
            return operands[packed.operands.index(weight)]
        if weight.recipe is None:
            raise InputError(
                "these inputs need weights that the frozen model does not hold. Call "
                "Model.freeze with inputs like them."
            )
        return weight.recipe(*(self.give(held, x) for x in weight.operands), **weight.options)

    @cached_property
    def _packings(self) -> dict[Weight, Weight]:
        """For each weight that can be unpacked from a held one, that one."""
        held = sorted(self.frozen or (), key=lambda weight: weight.name)  # one program in every run
        return {x: w for w in held if isinstance(w.recipe, Invertible) for x in w.operands}


def _has_any(weight: Weight, params: frozenset[str]) -> bool:
    return any(leaf.param in params for leaf in weight.leaves)
