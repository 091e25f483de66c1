"""Plumbing that knows nothing of ONNX: files, text, markup, threads and JAX's versions."""
