"""Suiting a fused module to XLA, to the compile cache and to the chosen precision."""
