"""Plumbing that knows nothing of ONNX: files, text, markup, warnings and JAX's versions."""
