"""Exact 64-bit arithmetic under a caller's transformation while JAX's x64 flag is off.

A stage is first traced in 32 bits. If a node turns out to need more (`nodes`), it is traced again
with the flag on. The equations of that trace that hold 64-bit values are then grouped (`regions`),
and each group becomes one primitive whose rules turn the flag on (`scope`). What enters and leaves
the model has 32 bits (`inputs` and `results`).
"""
