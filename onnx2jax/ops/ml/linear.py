"""Linear classifiers and regressors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onnx2jax.dtypes import NDArray
from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.lowering.registry import flops_rule
from onnx2jax.ops.attributes import Floats, Ints, Strings
from onnx2jax.ops.ml import ML
from onnx2jax.ops.ml.prepared import Prepared, prepared
from onnx2jax.ops.ml.scores import (
    both_classes,
    class_labels,
    float_rows,
    floats,
    product,
    transform,
)


@prepared("LinearRegressor", domain=ML)
def linear_regressor(
    *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Prepared:
    finish = transform(post_transform)
    return Partial(lambda model, x: finish(model(x)), affine(coefficients, intercepts, targets))


@prepared("LinearClassifier", domain=ML)
def linear_classifier(
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,  # says how the model was trained
    post_transform: str = "NONE",
) -> Prepared:
    labels = class_labels(classlabels_ints, classlabels_strings)
    columns = len(intercepts) or len(labels)
    finish = transform(post_transform)
    if columns == 1 and len(labels) == 2:
        finish = both_classes(post_transform, is_probability=True)
    elif columns == 1:
        labels = np.arange(2)
    elif columns != len(labels):
        raise ValueError(f"it has {columns} intercepts for {len(labels)} classes")

    def classify(model: Prepared, labels: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = model(x)
        best = (scores[:, 0] > 0).astype(np.int32) if columns == 1 else jnp.argmax(scores, axis=1)
        return labels[best], finish(scores)

    return Partial(classify, affine(coefficients, intercepts, columns), labels)


@flops_rule(f"{ML}.LinearRegressor", f"{ML}.LinearClassifier")
def linear_flops(x: Shaped) -> Any:
    return math.prod(x.shape(0)[:-1]) * len(x.node.attributes["coefficients"])


def affine(coefficients: Floats, intercepts: Floats, columns: int) -> Prepared:
    """`coefficients` holds one row of weights for each column of the result."""
    weights: NDArray = floats(coefficients).reshape(columns, -1).T.copy()
    return Partial(_affine, weights, np.broadcast_to(floats(intercepts or [0]), columns).copy())


def _affine(weights: jax.Array, intercepts: jax.Array, x: jax.Array) -> jax.Array:
    return product(float_rows(x, len(weights)), weights) + intercepts
