"""Linear models, and support vector machines, which are laid out as libsvm has them."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from onnx2jax.dtypes import NDArray
from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.lowering.registry import flops_rule
from onnx2jax.ops.attributes import Floats, Ints, Strings, choose
from onnx2jax.ops.ml import ML
from onnx2jax.ops.ml.prepared import Prepared, prepared
from onnx2jax.ops.ml.scores import as_rows, both_classes, class_labels, floats, transform


@prepared("LinearRegressor", domain=ML)
def linear_regressor(
    *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Prepared:
    finish = transform(post_transform)
    return Partial(lambda model, x: finish(model(x)), _linear(coefficients, intercepts, targets))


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

    return Partial(classify, _linear(coefficients, intercepts, columns), labels)


@flops_rule(f"{ML}.LinearRegressor", f"{ML}.LinearClassifier")
def linear_flops(x: Shaped) -> Any:
    return math.prod(x.shape(0)[:-1]) * len(x.node.attributes["coefficients"])


def _linear(coefficients: Floats, intercepts: Floats, columns: int) -> Prepared:
    """`coefficients` holds one row of weights for each column of the result."""
    weights: NDArray = floats(coefficients).reshape(columns, -1).T.copy()
    bias = np.broadcast_to(floats(intercepts or [0]), columns).copy()
    return Partial(lambda w, b, x: _product(_float_rows(x, len(w)), w) + b, weights, bias)


@prepared("SVMRegressor", domain=ML)
def svm_regressor(
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Prepared:
    finish = transform(post_transform)

    def regress(kernel: Prepared | None, combine: Prepared, x: jax.Array) -> jax.Array:
        score = combine(kernel(x) if kernel else x)
        return jnp.where(score > 0, 1, -1).astype(score.dtype) if one_class else finish(score)

    if not n_supports:
        return Partial(regress, None, _linear(coefficients, rho[:1], 1))
    kernel = _kernel(kernel_type, kernel_params, support_vectors, n_supports)
    return Partial(regress, kernel, _linear(coefficients[:n_supports], rho[:1], 1))


@prepared("SVMClassifier", domain=ML)
def svm_classifier(
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
) -> Prepared:
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes, vectors = len(labels), sum(vectors_per_class)
    if not vectors:
        return _linear_svm(coefficients, rho, labels, post_transform)
    if len(vectors_per_class) != classes:
        raise ValueError(f"it has {len(vectors_per_class)} vectors_per_class for {classes} classes")
    finish = transform(post_transform)
    if classes == 2 and not prob_a:
        finish = both_classes(post_transform, is_probability=post_transform != "NONE")
    spans = [slice(*ends) for ends in pairwise(accumulate(vectors_per_class, initial=0))]
    count = classes * (classes - 1) // 2  # each pair of classes has a classifier

    def classify(
        kernel: Prepared, weights: jax.Array, pairs: jax.Array, labels: jax.Array, x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        similarity = kernel(x)
        first, second = np.triu_indices(classes, 1)  # anew for each trace: see `dtypes.unshared`
        # For each class, what its vectors say against each other class.
        against = jnp.stack([_product(similarity[:, span], weights[span]) for span in spans], 1)
        scores = against[:, first, second - 1] + against[:, second, first] + pairs[0]
        winners = jnp.where(scores > 0, first, second)
        best = jnp.argmax((winners[:, :, None] == jnp.arange(classes)).sum(axis=1), axis=1)
        if prob_a:
            scores = _coupled(jax.nn.sigmoid(-(scores * pairs[1] + pairs[2])), classes)
        return labels[best], finish(scores)

    per_pair = [values[:count] for values in ((rho, prob_a, prob_b) if prob_a else (rho,))]
    return Partial(
        classify,
        _kernel(kernel_type, kernel_params, support_vectors, vectors),
        floats(coefficients[: (classes - 1) * vectors]).reshape(classes - 1, vectors).T.copy(),
        np.array(per_pair, np.float32).reshape(len(per_pair), count),
        labels,
    )


def _linear_svm(weights: Floats, rho: Floats, labels: NDArray, post_transform: str) -> Prepared:
    finish = transform(post_transform)
    # With two classes, onnxruntime gives the second whenever the best score is high enough.
    unsigned = min(weights) >= 0

    def classify(model: Prepared, labels: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = model(x)
        best, top = jnp.argmax(scores, axis=1), scores.max(axis=1)
        if len(labels) == 2:
            best = jnp.where(top >= 0.5 if unsigned else top > 0, 1, best)
        return labels[best], finish(scores)

    return Partial(classify, _linear(weights, rho[:1], len(labels)), labels)


def _kernel(kind: str, parameters: Floats, support_vectors: Floats, count: int) -> Prepared:
    """The function from rows to their similarity with each support vector."""
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    power = int(degree) if float(degree).is_integer() else degree
    kernels: dict[str, Callable[..., jax.Array]] = {
        "LINEAR": _product,
        "POLY": lambda x, vectors: (gamma * _product(x, vectors) + offset) ** power,
        "RBF": lambda x, vectors: jnp.exp(-gamma * _squared_distances(x, vectors)),
        "SIGMOID": lambda x, vectors: jnp.tanh(gamma * _product(x, vectors) + offset),
    }
    kernel = choose("kernel_type", kind, kernels)
    return Partial(
        lambda vectors, x: kernel(_float_rows(x, len(vectors)), vectors),
        floats(support_vectors).reshape(count, -1).T.copy(),
    )


def _squared_distances(x: jax.Array, vectors: jax.Array) -> jax.Array:
    # Expanding the square into a matrix product loses every digit on features far from zero.
    def add(total: jax.Array, feature: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + (feature[0][:, None] - feature[1]) ** 2, None

    zeros = jnp.zeros_like(x, shape=(x.shape[0], vectors.shape[1]))
    return lax.scan(add, zeros, (x.T, vectors), unroll=8)[0]


def _coupled(wins: jax.Array, classes: int) -> jax.Array:
    """Class probabilities from those of each pair, by minimising p'Qp over the simplex.

    libsvm stops early, so only its own steps and its stopping rule give its results.
    """
    first, second = np.triu_indices(classes, 1)
    wins = jnp.clip(wins, 1e-7, 1 - 1e-7)
    beats = jnp.zeros((wins.shape[0], classes, classes), wins.dtype)
    beats = beats.at[:, first, second].set(wins).at[:, second, first].set(1 - wins)
    diagonal = (beats**2).sum(axis=1)
    q = jnp.where(np.eye(classes, dtype=bool), diagonal[:, None], -beats * beats.mT)

    def slope(p: jax.Array) -> jax.Array:
        qp = (q * p[:, None]).sum(axis=2)
        return qp - (p * qp).sum(axis=1, keepdims=True)

    def improve(index: jax.Array, p: jax.Array) -> jax.Array:
        step = -(slope(p) / diagonal)[:, index, None]
        return (p + step * (jnp.arange(classes) == index)) / (1 + step)

    def unsettled(p: jax.Array) -> jax.Array:
        return jnp.abs(slope(p)).max(axis=1, keepdims=True) >= 0.005 / classes

    def sweep(p: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = jnp.where(unsettled(p), lax.fori_loop(0, classes, improve, p), p)
        return p, unsettled(p).any()

    def step(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return lax.cond(state[1], lambda: sweep(state[0]), lambda: state)  # type: ignore[no-any-return]

    uniform = jnp.full_like(diagonal, 1 / classes)
    # A counted loop, unlike a while loop, has a gradient.
    result: jax.Array = lax.fori_loop(0, 100, step, (uniform, unsettled(uniform).any()))[0]
    return result


def _float_rows(x: jax.Array, features: int) -> jax.Array:
    rows = as_rows(x)
    if rows.shape[1] != features:
        raise ValueError(f"it needs {features} features, but has {rows.shape[1]}")
    return rows.astype(np.float32)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # A GPU's default precision would move rows across a decision boundary.
    return jnp.matmul(a, b, precision="highest")
