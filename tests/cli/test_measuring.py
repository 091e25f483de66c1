import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from onnx2jax.comparison import benchmark, peers
from tests.models import mlp


@pytest.fixture
def only_onnxruntime(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda: ["onnxruntime"])
    monkeypatch.setattr(benchmark, "peak_flops", lambda: 1e9)


def test_profile_prints_a_table_and_writes_a_trace(cli):
    code, out, _ = cli("profile", mlp(), "--dim", "batch=64", "--trace", "trace.json")
    assert code == 0
    assert "Gemm" in out
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


@pytest.mark.usefixtures("only_onnxruntime")
def test_bench_reports_both_runtimes(cli):
    code, out, _ = cli("bench", mlp(), "--rounds", "1", "--json")
    report = json.loads(out)
    assert code == 0
    assert report["flops"] == 2 * (4 * 8 + 8 * 3)
    for measure in ("seconds", "first_result_seconds", "peak_bytes"):
        assert list(report[measure]) == ["onnx2jax", "onnxruntime"]


@pytest.mark.usefixtures("only_onnxruntime")
def test_bench_fails_when_the_outputs_differ(cli):
    code, out, _ = cli(
        "bench",
        mlp(),
        "--rounds",
        "1",
        "--latency-only",
        "--precision",
        "bfloat16",
        "--rtol",
        "1e-5",
    )
    assert code == 1
    assert "onnxruntime gives other outputs" in out


def test_persistent_cache_serves_a_second_process(tmp_path):
    onnx.save(mlp().model, tmp_path / "model.onnx")
    script = f"""if True:
        import jax, onnx2jax
        jax.monitoring.register_event_listener(lambda event, **details: print(event))
        onnx2jax.enable_persistent_cache({str(tmp_path / "cache")!r})
        onnx2jax.load({str(tmp_path / "model.onnx")!r})([[1, 2, 3, 4]])
    """
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)
    )
    assert ("cache_misses" in first, "cache_hits" in first) == (True, False)
    assert ("cache_misses" in second, "cache_hits" in second) == (False, True)
