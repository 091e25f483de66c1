"""Sizes that are not known while tracing: expressions, and the guards that conclusions rest on."""
