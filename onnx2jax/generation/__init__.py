"""Generating tokens with decoder-only language models."""

from onnx2jax.generation.loop import generate

__all__ = ["generate"]
