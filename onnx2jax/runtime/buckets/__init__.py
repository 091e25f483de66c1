"""Serving calls from padded programs: which to compile, when, and which to run."""

from onnx2jax.runtime.buckets.policy import Buckets, is_padded

__all__ = ["Buckets", "is_padded"]
