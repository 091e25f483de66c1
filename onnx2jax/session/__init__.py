"""onnxruntime's `InferenceSession` interface. Only the patch imports onnxruntime."""
