"""Describing a model without compiling or running it, for the `inspect` command."""
