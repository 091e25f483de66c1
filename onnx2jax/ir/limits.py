"""How much a model may ask of the loader and the tracer. `docs/loading.md` explains each limit."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import jax

from onnx2jax.dtypes import DType
from onnx2jax.errors import InputError


class LimitExceeded(ValueError):
    """Says what is too large and which limit to raise. Its catcher adds the file or the node."""


@dataclass(frozen=True)
class Limits:
    subgraph_depth: int = 32
    function_depth: int = 64
    function_nodes: int = 250_000
    folded_bytes: int = 1 << 30
    #: None stands for the memory of whichever machine the model runs on.
    tensor_bytes: int | None = None

    @staticmethod
    def chosen(given: Mapping[str, object]) -> "Limits":
        names, limits = [field.name for field in fields(Limits)], {}
        for name, value in given.items():
            if name not in names:
                raise InputError(f"there is no limit {name!r}. Choose from {', '.join(names)}.")
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 0:
                raise InputError(
                    f"the limit {name!r} must be an integer, 0 or more, but it is {value!r}."
                )
            limits[name] = int(value)
        return Limits(**limits)

    def check(self, name: str, amount: int, what: str) -> None:
        """Refuse an `amount` over the limit `name`. `what` says in words that it is needed."""
        if amount > (limit := getattr(self, name)):
            raise _exceeded(name, amount, what, f"the limit of {limit:,}")

    def check_tensor(self, shape: Sequence[Any], dtype: DType, what: str) -> None:
        """This runs for every node that is traced, so it does little until it has to refuse."""
        # XLA multiplies the other sizes of an empty tensor too, and aborts if they overflow.
        nbytes = math.prod(filter(None, shape)) * dtype.itemsize
        most = _host_memory() if self.tensor_bytes is None else self.tensor_bytes
        if not isinstance(nbytes, int) or nbytes <= most:  # it may be symbolic
            return
        what = f"{what}, {dtype}{list(shape)}, needs {nbytes:,} bytes"
        if self.tensor_bytes is not None:
            self.check("tensor_bytes", nbytes, what)
        elif nbytes > (most := max(most, _device_memory())):
            raise _exceeded("tensor_bytes", nbytes, what, f"the {most:,} of memory here")


DEFAULT_LIMITS = Limits()


#: What Python and XLA raise on reaching limits of their own.
EXHAUSTION = (MemoryError, RecursionError, jax.errors.JaxRuntimeError)


def reason(error: BaseException) -> str:
    """The error's message, with the way out if the machine has run out of something."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply for Python's stack. Raise sys.setrecursionlimit."
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        return f"memory has run out. Free some, or use smaller inputs. {error}".strip()
    return str(error)


def _exceeded(name: str, amount: int, what: str, limit: str) -> LimitExceeded:
    return LimitExceeded(
        f"{what}, which is over {limit}. If that is intended, raise the limit with "
        f"load(..., limits={{{name!r}: {amount}}}), or --limit {name}={amount}."
    )


@cache
def _host_memory() -> int:
    """The least of the machine's memory, its container's and the process's address space."""
    if sys.platform == "win32":
        return 1 << 40
    import resource

    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):  # there is no container, or its limit reads "max"
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(size for size in sizes if size > 0)


@cache
def _device_memory() -> int:
    """That of all accelerators together, since a tensor may be sharded over them."""
    first = jax.local_devices()[0]
    return int((first.memory_stats() or {}).get("bytes_limit", 0)) * jax.device_count()
