"""Operators that XLA cannot run as they stand: values decide their shapes, or they read text."""
