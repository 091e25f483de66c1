"""Where a compiled model spends its time and memory."""

from onnx2jax.profiling.measuring import profile
from onnx2jax.profiling.report import Profile

__all__ = ["Profile", "profile"]
