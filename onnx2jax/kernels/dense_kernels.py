"""The kernels that multiply by a matrix. Each gives the dtype that it sums in."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from onnx2jax.dtypes import DType
from onnx2jax.kernels import matmul
from onnx2jax.kernels.kernel import Kernel, Packing


@dataclass(frozen=True)
class Product:
    """`x @ w`, or `x @ w.T` if `w` is `transposed`. The shape and dtype are those of `w`."""

    x: jax.Array
    shape: tuple[int, ...]
    dtype: DType
    transposed: bool
    #: Whether `w` is the same in every call, so that packing it costs nothing.
    is_weight: bool


def _is_large(job: Product) -> bool:
    fits = job.is_weight and len(job.shape) == 2 and job.x.ndim and job.x.dtype == job.dtype
    return bool(fits) and matmul.is_large(job.shape, job.dtype)


def _is_one_row(job: Product) -> bool:
    size = math.prod(job.shape)
    return job.x.shape[-2:-1] == (1,) and isinstance(size, int) and size >= 1 << 12


def _rows(job: Product) -> Packing | None:
    return None if job.transposed else Packing(jnp.matrix_transpose)


def _columns(job: Product) -> Packing | None:
    return Packing(jnp.matrix_transpose) if job.transposed else None


def _multiply(job: Product, w: jax.Array) -> jax.Array:
    return matmul.wide_matmul(job.x, w)


ROWS_ON_CPU = Kernel("rows", lambda job, w: matmul.times_rows_on_cpu(job.x, w), _is_large, _rows)
ROWS = Kernel("rows", lambda job, w: matmul.times_rows(job.x, w), _is_large, _rows, "all")
# A kernel for the CPU alone is traced with the CPU's precision, which only one row gains by.
ONE_ROW = Kernel("matmul", _multiply, _is_one_row, _columns)
MATMUL = Kernel("matmul", _multiply, packs=_columns, runs_on="all")
