"""Strings and tokens. XLA cannot hold them, so these run in NumPy."""
