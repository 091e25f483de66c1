"""Timing runtimes: warm calls, and the first result and peak memory in a new process."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx2jax.tools.comparison import peers

_PAUSE = 0.08  # long enough for the last contender's spinning threads to go to sleep
_BURST = 0.05


def best_times(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's fastest call in seconds. They take turns, so that all meet the same neighbours."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE)
            calls, deadline = 0, time.perf_counter() + _BURST
            while calls < 3 or time.perf_counter() < deadline:
                started = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - started)
                calls += 1
    return best


class Startup(NamedTuple):
    seconds: float  # from the start of loading; imports are not counted
    peak_bytes: int | None


def measure_startup(runtime: str, path: str, feeds: Mapping[str, Any], **settings: Any) -> Startup:
    """`settings` are `gpu` for a peer; for onnx2jax, `load`'s options, a `cache` and `jit`."""
    request = pickle.dumps((runtime, path, dict(feeds), settings))
    # It imports what this process does. Without -P, a json.py in the current folder would run.
    command = [sys.executable, "-P", "-m", __name__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, input=request, capture_output=True, env=environment)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise peers.ComparisonError(
            f"{runtime} failed in a new process, with exit code {done.returncode}. {cause}"
        )
    return Startup(*json.loads(done.stdout.splitlines()[-1]))


def seconds_from_cache(path: str, feeds: Mapping[str, Any], **options: Any) -> float:
    """Our time to a first result, once an earlier process has filled a new persistent cache."""
    with tempfile.TemporaryDirectory() as cache:
        measure_startup("onnx2jax", path, feeds, cache=cache, **options)
        return measure_startup("onnx2jax", path, feeds, cache=cache, **options).seconds


def peak_bytes() -> int | None:
    """This process's peak resident memory, on Linux. getrusage would count its parent's too."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), None)


def _first_result(runtime: str, path: str, feeds: Any, settings: dict[str, Any]) -> Startup:
    if runtime != "onnx2jax":
        peers.import_peer(runtime)
        started = time.perf_counter()
        peers.open_peer(runtime, path, **settings)(peers.plain_feeds(feeds))
    else:
        import jax

        from onnx2jax.api.loading import load
        from onnx2jax.api.persistent_cache import enable_persistent_cache

        if cache := settings.pop("cache", None):
            enable_persistent_cache(cache)
        is_jitted, started = settings.pop("jit", False), time.perf_counter()
        call = load(path, **settings).__call__
        jax.block_until_ready((jax.jit(call) if is_jitted else call)(feeds))
    return Startup(time.perf_counter() - started, peak_bytes())


if __name__ == "__main__":
    print(json.dumps(_first_result(*pickle.load(sys.stdin.buffer))))
