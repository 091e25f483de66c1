"""What onnx2jax's own Python costs, per call and per node: `python -m benchmarks.overhead`."""

import time

import jax
import numpy as np
from onnx import TensorProto, helper

import onnx2jax
from benchmarks.report import machine, print_header, print_row
from onnx2jax.tools.comparison.timing import best_times

X = np.ones(4, np.float32)


def chain(length: int) -> bytes:
    ops = ("Tanh", "Neg", "Sin", "Abs")
    nodes = [helper.make_node(ops[i % 4], [f"v{i}"], [f"v{i + 1}"]) for i in range(length)]
    ends = [[helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, [4])] for i in (0, length)]
    return helper.make_model(helper.make_graph(nodes, "chain", *ends)).SerializeToString()


def call_overhead() -> float:
    """Seconds that a cached call of a one-node model takes beyond the bare jitted function."""
    model, bare = onnx2jax.load(chain(1)), jax.jit(jax.numpy.tanh)
    contenders = {
        "model": lambda: model(X)["v1"].block_until_ready(),
        "bare": lambda: bare(X).block_until_ready(),
    }
    ours, floor = best_times(contenders, rounds=30).values()
    return ours - floor


def main() -> None:
    print(f"{machine()}\nA cached call costs {call_overhead() * 1e6:.0f} µs more than jax.jit's.")
    print_header("Nodes in a chain", "Load and trace, s", "Compile, s")
    for length in (2_000, 20_000):
        data, started = chain(length), time.perf_counter()
        traced = jax.jit(onnx2jax.load(data)).trace(X)
        middle = time.perf_counter()
        traced.lower().compile()
        print_row(f"{length:,}", f"{middle - started:.2f}", f"{time.perf_counter() - middle:.2f}")


if __name__ == "__main__":
    main()
