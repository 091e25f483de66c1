"""Quantised tensors, and the layers that compute with them."""
