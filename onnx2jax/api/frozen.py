"""A model whose pytree leaves are its packed weights."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Sharding

from onnx2jax.api import display
from onnx2jax.errors import InputError
from onnx2jax.lowering import Weight
from onnx2jax.runtime.engine import Engine
from onnx2jax.runtime.tracing import StandIns
from onnx2jax.runtime.weight_cache import WeightSource
from onnx2jax.support import forks


class FrozenModel:
    """A model for inference, to pass to a jitted function. Get one from `Model.freeze`.

    Its leaves are the weights as the kernels want them, so no call spends time repacking.
    """

    def __init__(self, engine: Engine, weights: tuple[Weight, ...], arrays: Sequence[Any]) -> None:
        self._engine = engine
        self._order = weights
        self._arrays = list(arrays)

    def __call__(self, /, *args: Any, rng_key: Any = None, **kwargs: Any) -> dict[str, Any]:
        """The outputs by name, as from `Model`."""
        forks.check()
        feeds = self._engine.signature.bind(args, kwargs)
        return self._engine.run(feeds, self._weights, rng_key, ())

    def __repr__(self) -> str:
        return display.as_text("onnx2jax.FrozenModel", self._engine)

    def _repr_html_(self) -> str:
        return display.as_html("onnx2jax.FrozenModel", self._engine)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError(
            "packed weights have no stable format. Pickle the Model, and freeze it again."
        )

    def __deepcopy__(self, memo: object) -> "FrozenModel":
        return self

    @cached_property
    def _weights(self) -> "_Packed":
        return _Packed(dict(zip(self._order, self._arrays, strict=True)))


jax.tree_util.register_pytree_node(
    FrozenModel,
    lambda model: (model._arrays, (model._engine, model._order)),
    lambda static, leaves: FrozenModel(*static, leaves),
)


def weights_used(engine: Engine, feeds: Mapping[str, Any]) -> tuple[Weight, ...]:
    """The packed weights that a traced call with such inputs takes."""
    forks.check()
    recorder = StandIns()
    abstract = {name: x for name, x in feeds.items() if isinstance(x, jax.ShapeDtypeStruct)}
    key = jax.random.key(0)
    jax.eval_shape(lambda traced: engine.run({**feeds, **traced}, recorder, key, ()), abstract)
    return tuple(recorder.seen)


class _Packed(WeightSource):
    def __init__(self, arrays: dict[Weight, Any]) -> None:
        self._arrays = arrays
        self.traced = any(isinstance(array, jax.core.Tracer) for array in arrays.values())

    def arrays(self, weights: Sequence[Weight], placement: Sharding | None) -> list[jax.Array]:
        try:
            return [self._arrays[weight] for weight in weights]
        except KeyError:
            raise InputError(
                "these inputs need weights that the frozen model does not hold. Call "
                "Model.freeze with inputs like them."
            ) from None
