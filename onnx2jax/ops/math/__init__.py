"""Arithmetic, products, reductions, transforms and random numbers."""
