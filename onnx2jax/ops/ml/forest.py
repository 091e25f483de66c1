"""Decision trees as flat tables, and walking all of them for many rows at once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.blocks import by_blocks
from onnx2jax.ops.ml.prepared import Prepared
from onnx2jax.ops.ml.scores import as_rows, named_or_numbered

# Comparing a feature with a threshold has one of these outcomes. A node's test is the set of those
# that take its true branch.
_LESS, _EQUAL, _GREATER, _MISSING, _UNORDERED = 1, 2, 4, 8, 16

_LINKS = 2**31  # how many an int32 can tell apart
_WALKS = 1 << 20  # of one row down one tree, at a time
_FEWEST_ROWS = 64  # at a time, or adding up the votes tree by tree would not vectorise

#: In the order in which TreeEnsemble numbers them.
MODES = {
    "BRANCH_LEQ": _LESS | _EQUAL,
    "BRANCH_LT": _LESS,
    "BRANCH_GTE": _GREATER | _EQUAL,
    "BRANCH_GT": _GREATER,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _LESS | _GREATER | _UNORDERED,
    "BRANCH_MEMBER": 0,
}

# How votes combine, and the value that changes nothing.
_AGGREGATES: dict[str, tuple[np.ufunc, Callable[..., jax.Array], float]] = {
    "AVERAGE": (np.add, jnp.add, 0.0),
    "SUM": (np.add, jnp.add, 0.0),
    "MIN": (np.minimum, jnp.minimum, np.inf),
    "MAX": (np.maximum, jnp.maximum, -np.inf),
}


class Branches(NamedTuple):
    """The inner nodes. An index past them, in `roots` or `children`, counts on into the leaves."""

    roots: NDArray
    features: NDArray
    thresholds: NDArray
    tests: NDArray
    missing_is_true: NDArray
    children: NDArray  # (nodes, 2): the false branch, then the true one
    sets: dict[int, NDArray]  # the members, for each node that tests membership


class Votes(NamedTuple):
    """What the leaves add to the targets. A leaf may have any number of votes."""

    leaves: NDArray
    targets: NDArray
    weights: NDArray
    leaf_count: int
    target_count: int


def forest(branches: Branches, votes: Votes, aggregate: str | int) -> Prepared:
    """The function from rows to their aggregated scores, of shape (rows, targets)."""
    names = {name: name for name in _AGGREGATES}
    aggregate = named_or_numbered("aggregate_function", aggregate, names)
    walk, tally = _walker(branches, votes.leaf_count), _tallier(votes, aggregate)
    at_once = max(_WALKS // max(len(branches.roots), 1), _FEWEST_ROWS)

    def scores(walk: Prepared, tally: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        x = as_rows(x)
        return by_blocks(lambda rows: tally(walk(rows.of(x)), x.dtype), x.shape[0], at_once, axis=0)

    return Partial(scores, walk, tally)


def _walker(branches: Branches, leaves: int) -> Prepared:
    inner = len(branches.features)
    if {len(column) for column in branches[2:6]} != {inner}:
        raise ValueError("its nodes_* attributes differ in length")
    _check_range("node", np.append(branches.roots, branches.children), inner + leaves)
    _check_range("feature", branches.features, 2**31)

    def with_leaves(column: NDArray) -> NDArray:
        return np.pad(column, (0, leaves))

    # A leaf leads to itself, so that every row can take as many steps as the deepest needs.
    own = np.arange(inner, inner + leaves).repeat(2)
    tests = (branches.tests | np.where(branches.missing_is_true, _MISSING, 0)).astype(np.int32)
    depth, width = _depth(branches), int(branches.features.max(initial=-1)) + 1
    features = with_leaves(branches.features.astype(np.int32))
    # Where there is room, a link to a node holds its feature in the low bits, to save a lookup.
    bits = width.bit_length() if (inner + leaves) << width.bit_length() < _LINKS else 0

    def links(nodes: NDArray) -> NDArray:
        return (nodes.astype(np.int64) << bits | (features[nodes] if bits else 0)).astype(np.int32)

    return Partial(
        partial(_walk, depth=depth, width=width, inner=inner, bits=bits),
        links(branches.roots),
        None if bits else features,
        with_leaves(_without_subnormals(branches.thresholds)),
        tests[:1].reshape(()) if len(np.unique(tests)) == 1 else with_leaves(tests),
        links(np.append(branches.children, own).astype(np.int64)),
        _membership(branches.sets, inner + leaves),
    )


def _check_range(kind: str, indices: NDArray, count: int) -> None:
    if (outside := (indices < 0) | (indices >= count)).any():
        raise ValueError(f"it refers to {kind} {indices[outside][0]}, which does not exist")


def _depth(branches: Branches) -> int:
    level, inner = branches.roots, len(branches.features)
    for depth in range(inner + 1):
        if not (level := level[level < inner]).size:
            return depth
        level = np.unique(branches.children[level])
    raise ValueError("its trees have a cycle")


def _without_subnormals(thresholds: NDArray) -> NDArray:
    """XLA reads a subnormal number as zero, which would put zero on the wrong side of it."""
    thresholds = thresholds.astype(dtypes.accumulator(thresholds.dtype))
    tiny = np.finfo(thresholds.dtype).tiny
    return np.where(np.abs(thresholds) < tiny, np.sign(thresholds) * tiny, thresholds)


def _membership(sets: dict[int, NDArray], nodes: int) -> tuple[NDArray, NDArray] | None:
    """Each node's row in a table of members. Row 0 is the empty set, and NaN pads."""
    if not sets:
        return None
    rows = np.zeros(nodes, np.int32)
    rows[list(sets)] = np.arange(len(sets)) + 1
    width = max(1, *map(len, sets.values()))
    members = np.full((len(sets) + 1, width), np.nan, next(iter(sets.values())).dtype)
    for row, values in zip(members[1:], sets.values(), strict=True):
        row[: len(values)] = values
    return rows, members


def _take(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _walk(
    roots: jax.Array,
    features: jax.Array | None,
    thresholds: jax.Array,
    tests: jax.Array,
    children: jax.Array,
    sets: tuple[jax.Array, jax.Array] | None,
    x: jax.Array,
    *,
    depth: int,
    width: int,
    inner: int,
    bits: int,
) -> jax.Array:
    """The leaf that each row reaches in each tree, of shape (trees, rows)."""
    rows, columns = x.shape
    if columns < width:
        raise ValueError(f"it needs {width} features, but has {columns}")
    flat = x.astype(jnp.promote_types(x.dtype, thresholds.dtype)).reshape(-1)
    # One long axis, of trees by rows, vectorises better than a short axis of rows.
    starts = jnp.tile(jnp.arange(rows, dtype=np.int32) * columns, len(roots))

    def step(link: jax.Array, _: None) -> tuple[jax.Array, None]:
        node = link >> bits
        feature = link & (1 << bits) - 1 if features is None else _take(features, node)
        value, threshold = _take(flat, starts + feature), _take(thresholds, node)
        outcome = jnp.where(jnp.isnan(value), np.int32(_MISSING), np.int32(_UNORDERED))
        outcome = jnp.where(value < threshold, _LESS, outcome)
        outcome = jnp.where(value == threshold, _EQUAL, outcome)
        outcome = jnp.where(value > threshold, _GREATER, outcome)
        passed = outcome & (_take(tests, node) if tests.ndim else tests) != 0
        if sets:
            passed |= (_take(sets[1], _take(sets[0], node)) == value[..., None]).any(axis=-1)
        return _take(children, 2 * node + passed), None

    link = (roots[:, None] + jnp.zeros_like(x, np.int32, shape=(1, rows))).reshape(starts.shape)
    if depth and rows != 0:
        link = lax.scan(step, link, length=depth)[0]
    return (link >> bits).reshape(len(roots), rows) - inner


def _tallier(votes: Votes, aggregate: str) -> Callable[..., jax.Array]:
    leaves, targets, weights, leaf_count, target_count = votes
    if not len(leaves) == len(targets) == len(weights):
        raise ValueError("the attributes of its leaves differ in length")
    _check_range("target", targets, target_count)
    combine, _, neutral = _AGGREGATES[aggregate]
    # A boosted tree votes for one class of many, and a full row for each leaf would be mostly idle.
    single = target_count > 1 and len(np.unique(leaves)) == len(leaves)
    shape = (leaf_count, 1 if single else target_count)
    table = np.full(shape, neutral, dtypes.accumulator(weights.dtype))
    combine.at(table.reshape(-1), leaves if single else leaves * target_count + targets, weights)
    chosen = np.zeros((leaf_count, 1), np.int32)
    chosen[leaves, 0] = targets
    tally = partial(_tally, aggregate=aggregate, count=target_count)
    return Partial(tally, table, chosen if single else None)


def _tally(
    weights: jax.Array,
    targets: jax.Array | None,
    leaves: jax.Array,
    input_dtype: dtypes.DType,
    *,
    aggregate: str,
    count: int,
) -> jax.Array:
    _, combine, neutral = _AGGREGATES[aggregate]

    def add(total: jax.Array, leaf: jax.Array) -> tuple[jax.Array, None]:
        vote = _take(weights, leaf)
        if targets is not None:
            is_target = _take(targets, leaf) == jnp.arange(count, dtype=np.int32)
            vote = jnp.where(is_target, vote, neutral)
        return combine(total, vote), None

    # Tree by tree: in any other order, two classes with equal votes may round differently.
    dtype = jnp.promote_types(weights.dtype, input_dtype)
    start = jnp.full_like(leaves, neutral, dtype, shape=(leaves.shape[1], count))
    total = lax.scan(add, start, leaves, unroll=10)[0]
    if aggregate == "AVERAGE":
        return total / len(leaves)
    return jnp.where(total == neutral, 0, total) if neutral else total
