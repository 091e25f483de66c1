"""Time and peak memory at a usual size and at ten times that: `python -m benchmarks.scaling`."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnx2jax
from benchmarks.report import machine, print_header, print_row
from onnx2jax.tools.comparison.peers import open_peer
from onnx2jax.tools.comparison.timing import best_times, measure_startup

RUNTIMES = ("onnx2jax", "onnxruntime")
SUPPRESSION_TIMES_AS_LONG = 5
GROWTH_TIMES_AS_MUCH, GROWTH_EXTRA_MB = 1.5, 100

Arrays = dict[str, np.ndarray]


class Job(NamedTuple):
    size: str
    node: onnx.NodeProto
    feeds: Arrays
    constants: Arrays


class Cost(NamedTuple):
    size: str
    seconds: list[float]  # for each of RUNTIMES
    megabytes: list[float]


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def suppression(scale: int, classes: int = 1, count: int = 10_000) -> Job:
    count *= scale
    corners = uniform(1, count, 2) * 4000
    feeds = {"boxes": np.dstack([corners, corners + 40]), "scores": uniform(1, classes, count)}
    constants = {"most": np.array([300]), "overlap": np.float32([0.5])}
    node = helper.make_node("NonMaxSuppression", [*feeds, *constants], ["y"])
    return Job(f"{count:,} boxes", node, feeds, constants)


def forest(scale: int, trees: int = 5000, nodes: int = 63) -> Job:
    ids, tree = np.tile(np.arange(nodes), trees), np.repeat(np.arange(trees), nodes)
    leaf, rows = ids >= nodes // 2, 2000 * scale
    columns: dict[str, Any] = {
        "nodes_treeids": tree,
        "nodes_nodeids": ids,
        "nodes_featureids": (uniform(ids.size, seed=1) * 50).astype(int),
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": uniform(ids.size, seed=2),
        "nodes_truenodeids": np.where(leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * ids + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": ids[leaf],
        "target_ids": np.zeros_like(ids[leaf]),
        "target_weights": uniform(leaf.sum(), seed=3) - 0.5,
    }
    lists = {name: column.tolist() for name, column in columns.items()}
    node = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists
    )
    return Job(f"{rows:,} rows", node, {"x": uniform(rows, 50)}, {})


def attention(scale: int, op_type: str, **attributes: Any) -> Job:
    length = 512 * scale
    feeds = {name: 4 * uniform(1, length, 512, seed=i) - 2 for i, name in enumerate("qkv")}
    node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
    return Job(f"{length:,} tokens", node, feeds, {})


def convolution(scale: int) -> Job:
    side = round(224 * scale**0.5)
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    feeds, constants = {"x": uniform(1, 64, side, side)}, {"w": uniform(64, 64, 3, 3) - 0.5}
    return Job(f"{side} by {side}", node, feeds, constants)


JOBS: dict[str, Callable[[int], Job]] = {
    "suppression": suppression,
    "suppression_80_classes": partial(suppression, classes=80, count=8400),
    "forest": forest,
    "attention": partial(
        attention, op_type="MultiHeadAttention", domain="com.microsoft", num_heads=8
    ),
    "causal_attention": partial(
        attention, op_type="Attention", q_num_heads=8, kv_num_heads=8, is_causal=1
    ),
    "convolution": convolution,
}


def save(job: Job, path: str) -> None:
    result = TensorProto.INT64 if job.node.op_type == "NonMaxSuppression" else TensorProto.FLOAT
    graph = helper.make_graph(
        [job.node],
        "scaling",
        [
            helper.make_tensor_value_info(k, TensorProto.FLOAT, x.shape)
            for k, x in job.feeds.items()
        ],
        [helper.make_tensor_value_info("y", result, None)],
        [numpy_helper.from_array(x, name) for name, x in job.constants.items()],
    )
    versions = {"": 23, "ai.onnx.ml": 3, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=11), path)


def measure(job: Job, path: str, rounds: int) -> Cost:
    save(job, path)
    model, peer = onnx2jax.load(path), open_peer("onnxruntime", path, gpu=False)
    got, [want] = np.asarray(model(job.feeds)["y"]), peer(job.feeds)
    tolerance = 0 if want.dtype == np.int64 else 1e-4 * np.abs(want).max()
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)
    calls = [lambda: jax.block_until_ready(model(job.feeds)), lambda: peer(job.feeds)]
    seconds = best_times(dict(zip(RUNTIMES, calls, strict=True)), rounds)
    starts = (
        measure_startup("onnx2jax", path, job.feeds),
        measure_startup("onnxruntime", path, job.feeds, gpu=False),
    )
    megabytes = [(start.peak_bytes or np.nan) / 1e6 for start in starts]  # known only on Linux
    return Cost(job.size, list(seconds.values()), megabytes)


def report(name: str, usual: Cost, large: Cost) -> list[str]:
    """Print two rows, and return the targets that they miss."""
    growth = np.subtract(large.megabytes, usual.megabytes)
    allowed = GROWTH_TIMES_AS_MUCH * max(growth[1], 0) + GROWTH_EXTRA_MB
    missed = [f"{name}: memory grows by {growth[0]:.0f} MB"] if growth[0] > allowed else []
    for cost in (usual, large):
        ours, theirs = cost.seconds
        print_row(
            name,
            cost.size,
            f"{ours * 1e3:.1f}, {theirs * 1e3:.1f}",
            f"{ours / theirs:.1f}",
            ", ".join(f"{x:.0f}" for x in cost.megabytes),
            *(
                [f"{growth[0]:.0f}, {growth[1]:.0f}", f"{allowed:.0f}"]
                if cost is large
                else ["", ""]
            ),
        )
        if name.startswith("suppression") and ours > SUPPRESSION_TIMES_AS_LONG * theirs:
            missed.append(f"{name} of {cost.size}: {ours / theirs:.1f} times onnxruntime's time")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown {sorted(unknown)}; choose from {', '.join(JOBS)}")
    print(f"{machine()}\nEach pair is onnx2jax, then onnxruntime.")
    print_header("Job", "Size", "ms", "Times as long", "Peak MB", "Growth, MB", "Target, MB")
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.jobs:
            costs = (
                measure(JOBS[name](scale), str(Path(folder, f"{name}_{scale}.onnx")), args.rounds)
                for scale in (1, 10)
            )
            missed += report(name, *costs)
    print("\n" + ("\n".join(f"Missed: {line}" for line in missed) or "All targets are met."))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
