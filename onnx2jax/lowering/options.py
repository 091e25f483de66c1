"""The user's choices that change how a model is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import jax

from onnx2jax.errors import InputError

ConvChoice = Literal["auto", "lax", "im2col"]


@dataclass(frozen=True)
class Options:
    conv: ConvChoice = "auto"
    compact_weights: bool = False

    def __post_init__(self) -> None:
        if self.conv not in (choices := get_args(ConvChoice)):
            raise InputError(f"conv must be one of {choices}, but it is {self.conv!r}.")

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Scope JAX's settings to ONNX's rules, whatever the caller has chosen for their code."""
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision("highest"),
        ):
            yield
