"""Offline checks and timings on whatever accelerator is there. See docs/accelerators.md."""
