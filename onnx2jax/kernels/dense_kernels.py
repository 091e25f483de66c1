"""The kernels that multiply by a matrix. Each gives the dtype that it sums in."""

import math

import jax
import jax.numpy as jnp

from onnx2jax.kernels import matmul
from onnx2jax.kernels.kernel import Kernel, Packing
from onnx2jax.kernels.layer import Layer


def _is_large(job: Layer) -> bool:
    fits = not job.packs_in_call and len(job.shape) == 2 and job.x.ndim and job.x.dtype == job.dtype
    return bool(fits) and matmul.is_large(job.shape, job.dtype)


def _is_one_row(job: Layer) -> bool:
    size = math.prod(job.shape)
    return job.x.shape[-2:-1] == (1,) and isinstance(size, int) and size >= 1 << 12


def _rows(job: Layer) -> Packing | None:
    return None if job.transposed else Packing(jnp.matrix_transpose)


def _columns(job: Layer) -> Packing | None:
    return Packing(jnp.matrix_transpose) if job.transposed else None


def _multiply(job: Layer, w: jax.Array) -> jax.Array:
    return matmul.wide_matmul(job.x, w)


ROWS_ON_CPU = Kernel("rows", lambda job, w: matmul.times_rows_on_cpu(job.x, w), _is_large, _rows)
ROWS = Kernel("rows", lambda job, w: matmul.times_rows(job.x, w), _is_large, _rows, "all")
# A kernel for the CPU alone is traced with the CPU's precision, which only one row gains by.
ONE_ROW = Kernel("matmul", _multiply, _is_one_row, _columns)
MATMUL = Kernel("matmul", _multiply, packs=_columns, runs_on="all")
