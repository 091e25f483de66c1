"""All of a model but the values of its params. It is the static part of the model's pytree."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from onnx2jax.errors import LoadError
from onnx2jax.ir import Limits, Options, Weight
from onnx2jax.passes.prepare import make_module
from onnx2jax.passes.prepare.bounds import apply_bounds
from onnx2jax.reading.loading import Contents, ModelFile, parse_model
from onnx2jax.reading.selection import select_outputs
from onnx2jax.runtime.fingerprint import digest
from onnx2jax.runtime.runner import Runner

_PICKLE_FORMAT = 1


class Structure:
    """Two are equal if, given the same params, their models compute the same in every call."""

    def __init__(self, file: ModelFile, options: Options) -> None:
        if options.outputs is not None:
            file = select_outputs(file, options.outputs)
        self.file = apply_bounds(file, options.bounds)
        self.module = make_module(self.file, options)
        self.runner = Runner(self.module)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Structure) or hash(self) != hash(other):
            return self is other
        return self._identity == other._identity

    def __hash__(self) -> int:
        return hash((len(self.module.graph.nodes), self.module.graph.outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        contents, options = self.file.contents, asdict(self.module.options)
        return restore, (_PICKLE_FORMAT, contents.skeleton, contents.arrays, options)

    def __deepcopy__(self, memo: object) -> "Structure":
        return self

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        """It reads every constant outside the params, so it waits for a comparison."""
        module = self.module
        constants = {
            name: x.value if isinstance(x, Weight) and not x.param else x
            for name, x in module.constants.items()
        }
        signature = module.signature.specs, module.signature.outputs
        lowerings = [node.lowering for node in module.graph.walk()]
        return digest(module.graph, constants, signature), lowerings, module.options


def restore(
    version: int, skeleton: bytes, arrays: Sequence[Any], options: dict[str, Any]
) -> Structure:
    """Pickles name this function, so it keeps its name and its arguments."""
    if version > _PICKLE_FORMAT:
        raise LoadError(f"this model was pickled in format {version}. Upgrade onnx2jax to read it.")
    limits = Limits(**options.pop("limits"))
    file = parse_model(Contents(skeleton, tuple(arrays)), limits)
    return Structure(file, Options(**options, limits=limits))
