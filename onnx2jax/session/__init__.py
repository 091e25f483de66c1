"""onnxruntime's `InferenceSession` interface. Only the patch imports onnxruntime."""

from onnx2jax.session.inference import InferenceSession
from onnx2jax.session.patching import patch_onnxruntime

__all__ = ["InferenceSession", "patch_onnxruntime"]
