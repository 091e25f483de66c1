"""Numerical routines in plain JAX that know nothing of ONNX. Images are (batch, ..., channels)."""
