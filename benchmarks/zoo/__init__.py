"""Real third-party models with seeded inputs, for tests and benchmarks. See README.md."""

from benchmarks.zoo.checking import VARIANTS, assert_close, inputs, reference
from benchmarks.zoo.decoders import DECODERS
from benchmarks.zoo.models import MODELS
from benchmarks.zoo.store import fetch, path

__all__ = ["DECODERS", "MODELS", "VARIANTS", "assert_close", "fetch", "inputs", "path", "reference"]
