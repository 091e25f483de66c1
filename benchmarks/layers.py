"""Single layers beside onnxruntime, to find the slow ones: `python -m benchmarks.layers`."""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx2jax
from benchmarks.report import machine, print_header, print_row
from onnx2jax.tools.comparison.peers import open_peer
from onnx2jax.tools.comparison.timing import best_times

SLOWEST = 0.5

Shape = tuple[int, ...]


class Layer(NamedTuple):
    operator: str
    #: The shapes of the inputs that a call gives.
    fed: list[Shape]
    #: The other inputs: the shape of a weight, or an array, or None for one that is left out.
    constants: list[Any]
    attributes: dict[str, Any]


def layer(operator: str, x: Shape, *constants: Any, **attributes: Any) -> Layer:
    return Layer(operator, [x], [*constants], attributes)


def conv(x: Shape, outputs: int, *cells: int, group=1, stride=1, dilation=1) -> Layer:
    rank = len(x) - 2
    cells = cells if len(cells) == rank else cells * rank
    window = {"strides": [stride] * rank, "dilations": [dilation] * rank}
    pads = [size // 2 * dilation for size in cells] * 2
    weights = (outputs, x[1] // group, *cells), (outputs,)
    return layer("Conv", x, *weights, group=group, pads=pads, **window)


def transposed(x: Shape, outputs: int, cells: int, stride: int, group=1) -> Layer:
    rank = len(x) - 2
    window = {"strides": [stride] * rank, "pads": [(cells - stride) // 2] * 2 * rank}
    return layer(
        "ConvTranspose", x, (x[1], outputs // group, *[cells] * rank), group=group, **window
    )


def pool(operator: str, x: Shape, cells: int, stride: int) -> Layer:
    rank = len(x) - 2
    window = {"strides": [stride] * rank, "pads": [(cells - 1) // 2] * 2 * rank}
    return layer(operator, x, kernel_shape=[cells] * rank, **window)


def resize(x: Shape, factor: float, mode: str) -> Layer:
    return layer("Resize", x, None, np.float32([1, 1, factor, factor]), mode=mode)


def recurrent(operator: str, x: Shape, size: int, directions=1, **attributes: Any) -> Layer:
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator] * size
    weights = (directions, rows, x[2]), (directions, rows, size), (directions, 2 * rows)
    direction = "forward" if directions == 1 else "bidirectional"
    return layer(operator, x, *weights, hidden_size=size, direction=direction, **attributes)


LAYERS = {
    "conv 1x1": conv((1, 256, 28, 28), 512, 1),
    "conv 1x1, stride 2": conv((1, 256, 56, 56), 512, 1, stride=2),
    "conv 1x1, few channels": conv((1, 16, 160, 160), 24, 1),
    "conv 3x3": conv((1, 128, 28, 28), 128, 3),
    "conv 3x3, small map": conv((1, 512, 4, 4), 512, 3),
    "conv 3x3, stride 2": conv((1, 64, 112, 112), 128, 3, stride=2),
    "conv 3x3, dilation 12": conv((1, 256, 33, 33), 128, 3, dilation=12),
    "conv 3x3, odd channels": conv((1, 37, 57, 61), 51, 3),
    "conv 3x3, 3 outputs": conv((1, 64, 128, 128), 3, 3),
    "conv 3x3, 1 input": conv((1, 1, 256, 256), 32, 3),
    "conv 5x5, 1 output": conv((1, 32, 128, 128), 1, 5),
    "conv 7x7, stem": conv((1, 3, 224, 224), 64, 7, stride=2),
    "conv 1x7": conv((1, 128, 17, 17), 192, 1, 7),
    "conv 3x3, 32 groups": conv((1, 128, 56, 56), 128, 3, group=32),
    "conv 3x3, groups of 2": conv((1, 128, 56, 56), 128, 3, group=64),
    "conv 1x1, 3 groups": conv((1, 240, 28, 28), 240, 1, group=3),
    "depthwise 3x3": conv((1, 144, 56, 56), 144, 3, group=144),
    "depthwise 3x3, doubling": conv((1, 64, 56, 56), 128, 3, group=64),
    "depthwise 5x5, stride 2": conv((1, 240, 28, 28), 240, 5, group=240, stride=2),
    "depthwise 7x7": conv((1, 192, 28, 28), 192, 7, group=192),
    "depthwise 31x31": conv((1, 64, 28, 28), 64, 31, group=64),
    "depthwise 3x3, dilation 4": conv((1, 384, 33, 33), 384, 3, group=384, dilation=4),
    "1-D conv 3": conv((1, 512, 1600), 512, 3, stride=2),
    "1-D conv 7, dilation 3": conv((1, 32, 20000), 32, 7, dilation=3),
    "1-D conv 10, 1 input": conv((1, 1, 32000), 512, 10, stride=5),
    "1-D conv 128, 16 groups": conv((1, 768, 99), 768, 128, group=16),
    "1-D conv 257, 1 channel": conv((1, 1, 44100), 1, 257, stride=2),
    "1-D depthwise 31": conv((1, 512, 400), 512, 31, group=512),
    "3-D conv 3": conv((1, 32, 16, 32, 32), 32, 3),
    "3-D depthwise 3": conv((1, 96, 8, 28, 28), 96, 3, group=96),
    "transposed 2x2": transposed((1, 128, 64, 64), 64, 2, 2),
    "transposed 4x4": transposed((1, 128, 32, 32), 64, 4, 2),
    "transposed 4x4, depthwise": transposed((1, 64, 64, 64), 64, 4, 2, group=64),
    "1-D transposed 16": transposed((1, 256, 200), 128, 16, 8),
    "dense, 1 row": layer("MatMul", (1, 4096), (4096, 4096)),
    "dense, 3 rows": layer("MatMul", (3, 1024), (1024, 4096)),
    "dense, 16 rows": layer("MatMul", (16, 768), (768, 3072)),
    "dense, odd sizes": layer("MatMul", (333, 777), (777, 555)),
    "dense, 1 column": layer("MatMul", (4096, 1024), (1024, 1)),
    "dense, 10 columns": layer("MatMul", (4096, 256), (256, 10)),
    "batched product": Layer("MatMul", [(12, 197, 64), (12, 64, 197)], [], {}),
    "max pool 3x3": pool("MaxPool", (1, 64, 112, 112), 3, 2),
    "max pool 2x2": pool("MaxPool", (1, 64, 224, 224), 2, 2),
    "max pool 13x13": pool("MaxPool", (1, 256, 20, 20), 13, 1),
    "3-D max pool": pool("MaxPool", (1, 32, 16, 56, 56), 2, 2),
    "average pool 3x3": pool("AveragePool", (1, 256, 35, 35), 3, 1),
    "global average pool": layer("GlobalAveragePool", (8, 512, 28, 28)),
    "resize, nearest": resize((1, 128, 40, 40), 2, "nearest"),
    "resize, linear": resize((1, 64, 64, 64), 4, "linear"),
    "resize, cubic": resize((1, 3, 480, 640), 0.6, "cubic"),
    "transpose, matrix": layer("Transpose", (1500, 1500), perm=[1, 0]),
    "transpose, heads": layer("Transpose", (8, 197, 12, 64), perm=[0, 2, 1, 3]),
    "transpose, channels": layer("Transpose", (1, 640, 640, 3), perm=[0, 3, 1, 2]),
    "layer norm": layer("LayerNormalization", (1500, 768), (768,), (768,)),
    "instance norm": layer("InstanceNormalization", (1, 64, 128, 128), (64,), (64,)),
    "softmax": layer("Softmax", (512, 4000)),
    "LSTM": recurrent("LSTM", (200, 1, 256), 256),
    "LSTM, both ways": recurrent("LSTM", (100, 8, 128), 128, 2),
    "GRU": recurrent("GRU", (200, 1, 256), 256, linear_before_reset=1),
    "RNN": recurrent("RNN", (200, 4, 128), 256),
}


def built(given: Layer) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    feeds = {f"x{i}": rng.standard_normal(shape, np.float32) for i, shape in enumerate(given.fed)}
    names, weights = [*feeds], []
    for index, x in enumerate(given.constants):
        if isinstance(x, tuple):
            x = rng.standard_normal(x, np.float32) / np.float32(2 * math.prod(x[1:]) ** 0.5)
        names.append("" if x is None else f"w{index}")
        weights += [] if x is None else [numpy_helper.from_array(x, names[-1])]
    inputs = [helper.make_tensor_value_info(name, 1, x.shape) for name, x in feeds.items()]
    node = helper.make_node(given.operator, names, ["y"], **given.attributes)
    graph = helper.make_graph(
        [node], "layer", inputs, [helper.make_tensor_value_info("y", 1, None)], weights
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10
    ), feeds


def measure(given: Layer, path: Path, args: argparse.Namespace) -> tuple[float, float]:
    """Our seconds, and onnxruntime's."""
    proto, feeds = built(given)
    onnx.save(proto, path)
    model = onnx2jax.load(proto, kernels=args.kernels)
    peer = open_peer("onnxruntime", str(path), gpu=False)
    [want] = peer(feeds)
    np.testing.assert_allclose(model(feeds)["y"], want, atol=1e-4 * np.abs(want).max())
    placed = jax.device_put(feeds)  # a NumPy array that is not aligned would be copied in each call
    contenders = {
        "ours": lambda: model(placed)["y"].block_until_ready(),
        "theirs": lambda: peer(feeds),
    }
    ours, theirs = best_times(contenders, args.rounds).values()
    return ours, theirs


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only the layers with one in their name")
    parser.add_argument("--kernels", choices=("auto", "xla"), default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    names = [name for name in LAYERS if not args.words or any(x in name for x in args.words)]
    if not names:
        parser.error(f"no layer has such a name; they are {'; '.join(LAYERS)}")
    print(machine())
    print_header("Layer", "ms", "Against onnxruntime")
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            ours, theirs = measure(LAYERS[name], Path(folder, "layer.onnx"), args)
            ratios[name] = theirs / ours
            print_row(name, f"{ours * 1e3:.2f}", f"{ratios[name]:.2f}")
    print_row("geometric mean", "", f"{statistics.geometric_mean(ratios.values()):.2f}")
    if slow := [name for name, ratio in ratios.items() if ratio < SLOWEST]:
        print(f"Under {SLOWEST} of onnxruntime's speed: {'; '.join(slow)}", file=sys.stderr)
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main())
