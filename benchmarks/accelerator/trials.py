"""Running each contender in processes of its own, so that many compile at once.

A process that crashes or takes too long then costs only its own results.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accelerator.cases import Case
from benchmarks.accelerator.contenders import CONTENDERS, OURS
from onnx2jax.tools.comparison.timing import best_times


class Trial(NamedTuple):
    case: Case
    precision: str
    contender: str


@dataclass
class Outcome:
    seconds: float = np.inf
    error: float = np.nan
    #: Why there is no result.
    failure: str = ""


class Worker:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.submit = self._pool.submit
        self._pid = self.submit(os.getpid)

    def close(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self._pid.result():
                child.kill()
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def workers_for(trials: Sequence[Trial], count: int) -> Iterator[dict[Trial, Worker]]:
    """A contender that compiles gets `count` workers. Each takes a model's cases in a precision."""
    groups = list(dict.fromkeys((trial.case.path, trial.precision) for trial in trials))

    def place(trial: Trial) -> tuple[str, int]:
        compiles = trial.contender in (OURS, "torch.compile")
        return trial.contender, groups.index((trial.case.path, trial.precision)) % count * compiles

    workers = {key: Worker() for key in set(map(place, trials))}
    try:
        yield {trial: workers[place(trial)] for trial in trials}
    finally:
        for worker in workers.values():
            worker.close()


def prepare(workers: dict[Trial, Worker], deadline: float) -> dict[Trial, Outcome]:
    """Warm each trial up, and check its result. What is not ready by the deadline is dropped."""
    last_start = deadline - 0.2 * (deadline - time.time())
    futures = {trial: at.submit(_warm_up, trial, last_start) for trial, at in workers.items()}
    late = wait(futures.values(), deadline - time.time()).not_done
    stopped = {workers[trial] for trial, future in futures.items() if future in late}
    for worker in stopped:
        worker.close()
    outcomes = {trial: Outcome() for trial in workers}
    for trial, future in futures.items():
        with _noting_failure(outcomes[trial]):
            if future in late:
                raise TimeoutError("it was not ready in time")
            outcomes[trial].error = trial.case.error(future.result())
            if workers[trial] in stopped:
                raise TimeoutError("its process was stopped, as another case was not ready in time")
    return outcomes


def measure(trial: Trial, worker: Worker, outcome: Outcome, deadline: float) -> None:
    """One round. Only one may run at a time."""
    may_repeat = not trial.case.unseen and time.time() < deadline - 10
    if outcome.failure or (np.isfinite(outcome.seconds) and not may_repeat):
        return
    with _noting_failure(outcome):
        future = worker.submit(_time, trial)
        if wait([future], deadline - time.time()).done:
            outcome.seconds = min(outcome.seconds, future.result())
        elif not np.isfinite(outcome.seconds):  # an earlier round's time stands
            raise TimeoutError("there was no time left to time it")


@contextmanager
def _noting_failure(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtimes' failures share no base class
        outcome.failure = " ".join(f"{type(error).__name__}: {error}".split())[:300]


# The rest runs in a worker, which keeps here the calls that it has warmed up.
_CALLS: dict[Trial, list[Callable[[], Any]]] = {}


def _warm_up(trial: Trial, last_start: float) -> np.ndarray:
    if time.time() > last_start:
        raise TimeoutError("there was no time left to start it")
    case = trial.case
    contender = CONTENDERS[trial.contender](case, trial.precision)

    def call(length: int) -> Callable[[], Any]:
        feeds = case.feeds(length)
        if case.tokens:
            return partial(contender.generate, feeds, case.tokens)
        return partial(contender.run, feeds if case.unseen else contender.placed(feeds))

    calls = list(map(call, case.lengths))
    # Runtimes tune themselves, record graphs and compile for a shape that recurs.
    for warm_up in calls * (1 if case.unseen else 3):
        result = warm_up()
    _CALLS[trial] = list(map(call, case.unseen)) or calls
    return contender.on_host(result)


def _time(trial: Trial) -> float:
    calls = _CALLS[trial]
    if not trial.case.unseen:
        return best_times({"call": calls[0]}, rounds=1)["call"]
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) / len(calls)
