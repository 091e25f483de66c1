"""Each run is a process of its own, since JAX's cache is global."""

import json
import subprocess
import sys
import zlib
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import numpy as np
import onnx
import pytest

from onnx2jax.runtime.trace_store import STORE
from onnx2jax.support import cache_repair
from tests.accelerators import pretend_gpu
from tests.kit import expected, f32, load, make, rand, rename

SCRIPT = """
import json, sys
import jax, numpy as np, onnx2jax
from onnx2jax.runtime import tracing

jax.config.update("jax_num_cpu_devices", 2)
events, trace = [], tracing._record
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
tracing._record = lambda *args: events.append("traced") or trace(*args)
onnx2jax.enable_persistent_cache("cache")
for name in sys.argv[1:]:
    with jax.set_mesh(jax.make_mesh((2,), ("devices",))):  # it must leave nothing for others
        onnx2jax.load(name)(np.load("x.npy"))
    events.clear()
    y = onnx2jax.load(name)(np.load("x.npy"))["y"].tolist()
    print(json.dumps([y, sorted({"traced", "cache_misses"}.intersection(events))]))
"""

X = rand(1, 2, 5, 5)
FRESH, STORED = ["cache_misses", "traced"], []


def variant(alpha=0.1, scale=1.0, end=3):
    body = f"c = Conv(x, w)\n r = LeakyRelu<alpha = {alpha}>(c)\n y = Slice(r, start, end, axis)"
    kernel = np.random.default_rng(0).standard_normal((3, 2, 3, 3))
    constants = {"start": np.array([0]), "end": np.array([end]), "axis": np.array([2])}
    return make(17, body, {"x": X}, {"w": f32(kernel * scale), **constants})


def run(folder, *cases):
    """What each model's call had to do. Its result is checked on the way."""
    np.save(folder / "x.npy", X)
    names = [f"{index}.onnx" for index in range(len(cases))]
    for name, case in zip(names, cases, strict=True):
        onnx.save(case.model, folder / name)
    script = f"import sys; sys.path[:0] = {sys.path!r}\n{SCRIPT}"
    lines = subprocess.check_output([sys.executable, "-c", script, *names], cwd=folder)
    results = [json.loads(line) for line in lines.splitlines()]
    for (y, _), case in zip(results, cases, strict=True):
        np.testing.assert_allclose(y, expected(case)[0], atol=1e-5)
    return [work for _, work in results]


def test_a_later_process_reuses_what_is_equal_and_nothing_else(tmp_path):
    assert run(tmp_path, variant()) == [FRESH]
    renamed = rename(variant(), {"r": "other"})  # a profile shows the names in the program
    later = run(tmp_path, variant(), variant(scale=2), variant(alpha=0.5), variant(end=2), renamed)
    assert later == [STORED, STORED, FRESH, FRESH, FRESH]


def test_damaged_entries_cost_one_start(tmp_path):
    run(tmp_path, variant())
    assert run(tmp_path, variant()) == [STORED]  # which notes the entries as sound
    alpha, other = (np.float32(x).tobytes() for x in (0.1, 0.7))
    for entry in (tmp_path / "cache").glob("onnx2jax-*"):  # it still parses
        entry.write_bytes(entry.read_bytes().replace(alpha, other))
    for entry in (tmp_path / "cache").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:-9])
    (tmp_path / "cache" / "my-cache").write_text("not JAX's")
    assert run(tmp_path, variant(), variant()) == [FRESH, STORED]
    assert (tmp_path / "cache" / "my-cache").exists()


PADDED = """
import sys
import jax, numpy as np, onnx2jax
from onnx2jax.runtime import tracing
from tests.kit import assert_matches, expected, f32, make, rand

events, record = [], tracing._record
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
tracing._record = lambda *args: events.append("traced") or record(*args)
onnx2jax.enable_persistent_cache("cache")
body = '''
    r = Resize<mode = "linear">(x, , scales)
    s = Shape(r)
    h = Div(s, two)
    y = ReduceMean<axes = [0]>(r)'''
consts = {"scales": f32([1.5, 1]), "two": np.array(2)}
cases = [
    make(17, body, {"x": rand(int(n), 2)}, consts, dims={"x": ["n", 2]}, outputs="y, h")
    for n in sys.argv[1:]
]
model = onnx2jax.load(cases[0].model, shapes="padded")
for case in cases:
    assert_matches(case, list(model(case.feeds).values()), expected(case))
print(model.cache_info().misses, *sorted({"traced", "cache_misses"}.intersection(events)))
"""


def test_a_later_process_reuses_a_padded_program_for_other_sizes(tmp_path):
    def start(*sizes):
        script = f"import sys; sys.path[:0] = {sys.path!r}\n{PADDED}"
        command = [sys.executable, "-c", script, *sizes]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert start("14", "10") == ["1", *FRESH]
    assert start("12", "4") == ["1", *STORED]


@pytest.mark.parametrize(
    ("backends", "platforms"),
    [(["cuda"], [("cuda",)]), (["rocm"], [("rocm",)]), (["cuda", "rocm"], [])],
)
def test_a_gpus_trace_is_stored_for_its_own_kind(tmp_path, monkeypatch, backends, platforms):
    """Then JAX refuses to run it, as there is only a CPU."""
    pretend_gpu(monkeypatch)
    clients = {name: SimpleNamespace(platform="gpu") for name in backends}
    monkeypatch.setattr(jax.extend.backend, "backends", lambda: clients)
    monkeypatch.setattr(STORE, "folder", tmp_path)
    read, deserialize = [], jax.export.deserialize
    monkeypatch.setattr(jax.export, "deserialize", lambda x: read.append(deserialize(x)) or read[0])
    with pytest.raises(Exception, match="platforms") if platforms else nullcontext():
        load(variant())(X)
    assert [exported.platforms for exported in read] == platforms


def test_only_entries_that_are_known_to_be_damaged_are_removed(tmp_path, monkeypatch):
    # A Zstandard frame that holds one raw block.
    frame = bytes.fromhex("28b52ffd2007390000") + b"program"
    deflated = zlib.compress(b"program")
    entries = {"zstd": frame, "cutzstd": frame[:-1], "zlib": deflated, "cutzlib": deflated[:-1]}
    for name, data in (entries | {"empty": b""}).items():
        (tmp_path / f"{name}-{'0' * 64}-cache").write_bytes(data)

    def kept():
        cache_repair.remove_damaged(tmp_path)
        return {entry.name.split("-")[0] for entry in tmp_path.glob("*-cache")}

    def decompress(data):
        if data != frame:
            raise EOFError
        return b"program"

    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert kept() == {"zlib", "zstd", "cutzstd"}
    zstandard = SimpleNamespace(decompress=decompress, ZstdError=EOFError)
    monkeypatch.setitem(sys.modules, "zstandard", zstandard)
    assert kept() == {"zlib", "zstd"}
