"""Generating tokens with language models.

A step is the model's graph under exact padding, traced for one sequence and mapped over the batch.
So the graph sees each sequence alone and at its true length, whatever it does with that.
"""

from onnx2jax.generation.decoder import Decoder
from onnx2jax.generation.generating import generate

__all__ = ["Decoder", "generate"]
