"""Made-up inputs, for finding out what a file does not declare."""

from typing import Any

import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Module, ValueSpec

#: The batch, other dynamic axes, and those of a `past` input. Sizes of 1 come last, because a
#: Squeeze without axes would drop them.
TRIAL_SIZES = (
    (2, 32, 32),
    (2, 224, 224),
    (2, 2, 0),
    (2, 2, 2),
    (2, 1024, 0),
    (1, 32, 0),
    (1, 224, 0),
    (1, 1, 0),
)


def made_up_feeds(module: Module, sizes: tuple[int, int, int]) -> dict[str, Any]:
    signature = module.signature
    return signature.checked({spec.name: _made_up(spec, sizes) for spec in signature.required})


def _made_up(spec: ValueSpec, sizes: tuple[int, int, int]) -> Any:
    if spec.kind == "map":
        return {}
    if spec.shape is None or spec.dtype is None:
        raise Onnx2JaxError(f"the input {spec.name!r} has no declared rank")
    batch, other = sizes[0], sizes[2] if spec.name.startswith("past") else sizes[1]
    shape = [
        size if isinstance(size, int) else other if axis else batch
        for axis, size in enumerate(spec.shape)
    ]
    array = np.full(shape, "a" if spec.dtype == dtypes.STRING else 1, spec.dtype)
    return array if spec.kind == "tensor" else [array, array]
