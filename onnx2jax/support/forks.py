"""Refusing to compute in a fork of a process where JAX had started, which would wait for ever.

A fork copies only the calling thread, so work handed to JAX's thread pools is never done.
"""

import os

from onnx2jax.errors import Onnx2JaxError
from onnx2jax.support import compat

_has_run = has_lost_threads = False


def check() -> None:
    """Call this before anything that may hand work to JAX."""
    if has_lost_threads:
        raise Onnx2JaxError(
            "this process is a fork of one that had already used JAX, and JAX's threads do not "
            "survive a fork. Start workers with multiprocessing.get_context('spawn'), or fork "
            "after loading and before the first run, warm-up or other use of JAX."
        )


def note_run() -> None:
    """`jax.clear_caches` wipes the sign that `compat` reads, so our own runs are remembered."""
    global _has_run
    _has_run = True


def jax_has_started() -> bool:
    return _has_run or compat.backend_was_requested()


def _after_fork() -> None:
    global has_lost_threads
    has_lost_threads = jax_has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
