"""`onnx2jax run`."""

import argparse
import json
import math
import time
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from onnx2jax import files
from onnx2jax.cli import _arguments
from onnx2jax.errors import InputError

_EXAMPLES = """\
  onnx2jax run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=8
  onnx2jax run model.onnx --input images=photo.npy --save outputs.npz
"""
_SHOWN = 6


def add_parser(commands: _arguments.Commands) -> None:
    parser = _arguments.add_command(commands, "run", "run a model and print its outputs", _EXAMPLES)
    _arguments.add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--save",
        metavar="FILE",
        help="write the outputs to a .npz file, or a single one to .npy",
    )
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    import jax

    from onnx2jax.cli._inputs import gather_inputs

    model = _arguments.load_model(args)
    feeds = gather_inputs(model.inputs, args)
    started = time.perf_counter()
    jax.block_until_ready(model(feeds))
    compiled = time.perf_counter()
    outputs = jax.block_until_ready(model(feeds))
    seconds = time.perf_counter() - compiled

    arrays = dict(_arrays(outputs))
    compiling = max(compiled - started - seconds, 0)
    if args.save:
        _save(arrays, args.save)
    if args.json:
        report = {
            "inputs": {name: _summary(array) for name, array in feeds.items()},
            "outputs": {name: _summary(array) for name, array in arrays.items()},
        }
        print(json.dumps({**report, "compile_seconds": compiling, "run_seconds": seconds}))
        return 0
    for name, array in feeds.items():
        print(f"input  {name}: {array.dtype}{list(array.shape)}")
    for name, array in arrays.items():
        print(f"output {name}: {array.dtype}{list(array.shape)} {_preview(array)}")
    print(f"compile {compiling:.2f} s, run {seconds * 1e3:.2f} ms on {jax.default_backend()}")
    return 0


def _summary(array: Any) -> dict[str, Any]:
    # JSON has no NaN, infinity or complex numbers, so those are written as text.
    items = array.reshape(-1)[:_SHOWN].tolist()
    plain = [
        x if isinstance(x, int | str) or (isinstance(x, float) and math.isfinite(x)) else str(x)
        for x in items
    ]
    return {"dtype": str(array.dtype), "shape": list(array.shape), "first_values": plain}


def _arrays(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The outputs as NumPy arrays: a sequence's items as name.0, name.1, and maps as a table."""
    import numpy as np

    for name, value in outputs.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield name, np.array([list(row.values()) for row in value], np.float32)
        elif isinstance(value, list):
            yield from _arrays({f"{name}.{index}": item for index, item in enumerate(value)})
        elif value is not None:
            array = np.asarray(value)
            yield name, array.astype(str) if array.dtype == object else array


def _preview(array: Any) -> str:
    items = array.reshape(-1)[:_SHOWN].tolist()
    shown = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in items]
    return f"[{', '.join(shown + ['...'] * (array.size > _SHOWN))}]"


def _save(arrays: Mapping[str, Any], path: str) -> None:
    import numpy as np

    # NumPy's format has no bfloat16, float8 or int4. float32 holds each of them exactly.
    arrays = {
        name: x.astype(np.float32) if x.dtype.isbuiltin == 2 else x for name, x in arrays.items()
    }
    single = path.lower().endswith(".npy")
    if not single and not path.lower().endswith(".npz"):
        raise InputError(f"cannot save to {path!r}. Name a .npz file, or .npy for one output.")
    if single and len(arrays) != 1:
        raise InputError(f"a .npy file holds one array, but there are {len(arrays)}. Use .npz.")
    with files.replacing(path) as file:
        if single:
            np.save(file, *arrays.values())
            return
        # numpy.savez takes names as keywords, so it refuses an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
