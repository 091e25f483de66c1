"""Timing contenders on a machine whose speed comes and goes."""

import time
from collections.abc import Callable, Mapping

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
