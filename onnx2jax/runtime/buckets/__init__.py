"""Serving calls from padded programs: which to compile, when, and which to run."""

from onnx2jax.runtime.buckets.serving import Buckets, is_padded
from onnx2jax.runtime.buckets.warming import warm_up_ranges

__all__ = ["Buckets", "is_padded", "warm_up_ranges"]
