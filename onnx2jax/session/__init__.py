"""onnxruntime's `InferenceSession` interface. Nothing here imports onnxruntime."""

from onnx2jax.session.inference import InferenceSession

__all__ = ["InferenceSession"]
