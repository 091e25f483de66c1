"""Operators in onnxruntime's domain, com.microsoft."""
