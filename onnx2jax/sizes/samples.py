"""Choosing the sizes at which a trace tries out its formulas.

They decide only how many shapes a program serves. Guards keep it right on all the others.
"""

import numpy as np

from onnx2jax.dtypes import NDArray

COUNT = 1024

# Many models take only multiples of a stride or of a patch, on all their axes at once.
_STRIDES = np.resize([1, 1, 1, 1, 1, 2, 4, 8, 14, 16, 28, 32, 32, 56, 64, 128], COUNT)
#: The first samples, which are the hint and the bucket's largest sizes.
CORNERS = 17


def of_symbol(seed: int, hint: int, capacity: int) -> NDArray:
    """The first is the hint, and the next few are the largest multiple of each stride."""
    rng = np.random.default_rng(seed)
    stride = np.where(capacity >= _STRIDES, _STRIDES, 1)
    most = capacity // stride
    few = np.minimum(most, 40)
    choices = most, most - rng.integers(few + 1), rng.integers(few // 4 + 1), rng.integers(most + 1)
    kind = rng.choice(5, COUNT, p=[0.3, 0.2, 0.1, 0.3, 0.1])
    kind[:CORNERS] = 0
    kind[0] = 4
    return np.asarray(np.choose(kind, [*(x * stride for x in choices), hint]), np.int64)


def of_count(seed: int, most: int) -> NDArray:
    """For a size that depends on values. If `is_complete(most)`, every count is among them."""
    samples = of_symbol(seed, most, most)
    if is_complete(most):
        samples[-most - 1 :] = np.random.default_rng(seed).permutation(most + 1)
    return samples


def is_complete(most: int) -> bool:
    return most < COUNT // 2
