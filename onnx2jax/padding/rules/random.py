"""Random operators. They draw for the flattened tensor, so padding never shifts the numbers."""

from typing import Any

import jax

from onnx2jax.padding.call import Call, carried, rule
from onnx2jax.padding.rules.reshaping import reshaped
from onnx2jax.padding.values import Padded, product
from onnx2jax.sizes.expressions import NoRule


@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Dropout")
def drawn(call: Call) -> Any:
    name = next(name for name in ("x", "p", "data") if call[name] is not None)
    x = call.lifted(call[name])
    if call["key"] is None:  # a Dropout that does not train
        return carried(call.run(**{name: x}), x.shape)
    if not jax.config.jax_threefry_partitionable:
        raise NoRule("draws by the whole shape while jax_threefry_partitionable is off", x.shape)
    flat = reshaped(x, [product(x.shape)])
    outputs = call.run(**{name: flat})
    return tuple(y if y is None else reshaped(Padded(y, flat.shape), x.shape) for y in outputs)
