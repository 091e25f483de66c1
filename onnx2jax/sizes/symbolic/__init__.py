"""Sizes that stay symbolic in an export, and the constraints on them that a graph implies.

JAX takes two sizes for equal only if they are spelled alike, and its comparisons slow down
exponentially as divisions nest. So each size that a node makes is rewritten in one flat form.
Where a node needs more than is known, the export adds a constraint and traces again.
"""
